"""Reading settings: a flag beats its variable, the alias, the user's file, and the site's."""

import math
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from rankguard_launcher.commands import config, values
from rankguard_launcher.commands.option_table import NEVER_OFF, OPTIONS, Option
from rankguard_launcher.model import masking
from rankguard_launcher.model.settings import HOOK_VARIABLE, LONG_GRACE, Settings
from rankguard_launcher.model.text import Refusal

_PREFIX = "RANKGUARD_"
# Set by us, for ranks and hooks to read.
_EXPORTED = [_PREFIX + n for n in ("ATTEMPT", "JOB_ID", "RECORD", "EXIT_CODE", "SUMMARY")]
_EXPORTED += [HOOK_VARIABLE]
# A job that a hook starts would run that hook again, and replace the files of the hook's own job.
_ONLY_FLAGS_IN_HOOKS = ("on_exit", "on_restart", "probe", "report", "metrics")
_KEYS = ["RANKGUARD_KEY", "RANKGUARD_KEY_FILE"]  # no flags, which other users could read
_OF_RESTARTS = ("restart_delay", "no_restart_on", "max_failed_starts", "min_nodes", "warm")


class Reading(NamedTuple):
    settings: Settings
    sources: dict[str, str]  # the flag or variable that set each one
    warnings: list[str]


Offers = Mapping[str, tuple[str, str]]  # by setting: a source, and its text


def read(flags: Mapping[str, str | None], environ: Mapping[str, str], *defaults: Offers) -> Reading:
    """`defaults` are what a platform has said, and come last."""
    home = environ.get("XDG_STATE_HOME", "")
    home = home if os.path.isabs(home) else os.path.expanduser("~/.local/state")
    chosen: dict[str, Any] = {}
    if os.path.isabs(home):  # a user may have no home
        chosen["state_dir"] = os.path.join(home, "rankguard")
    ranking: dict[str, int] = {}  # of each setting's source, where 0 is a flag
    sources, warnings = {}, _unknown_variables(environ)
    others = [*_files(flags.get("config") or environ.get("RANKGUARD_CONFIG", "")), *defaults]
    for option in OPTIONS:
        offers = [(option.flag, flags.get(option.name))]
        offers += [(name, environ.get(name)) for name in (option.variable, option.alias)]
        offers += [other.get(option.name, ("", "")) for other in others]
        if environ.get(HOOK_VARIABLE) and option.name in _ONLY_FLAGS_IN_HOOKS:
            del offers[1:]
        source, given = next(((s, t) for s, t in offers if t and t.strip()), ("", ""))
        if not source:
            continue
        text = given if option.parse is values.pattern else given.strip()
        try:
            chosen[option.name] = _parse(option, text)
            sources[option.name], ranking[option.name] = source, offers.index((source, given))
            if option.parse is values.ranks:
                chosen["hosts_may_differ"] = text.isalpha()
        except ValueError as error:
            setting = source if source == option.flag else f"{source} ({option.flag})"
            problem = f"bad value {masking.script(text)!r} for {setting}: {error}"
            if option.name != "shutdown_grace" or source not in (option.variable, option.alias):
                raise Refusal(problem) from None
            warnings.append(f"{problem}; using {Settings.shutdown_grace} s")
    if chosen.get("stall_timeout") == values.AUTO:
        chosen |= {"stall_timeout": math.inf, "learns_stall": True}
    settings = Settings(**chosen)
    _choose_kind(settings, ranking)
    if not settings.serve and "term_grace" not in chosen:
        settings.term_grace = LONG_GRACE
    if settings.may_restart and "peer_timeout" not in chosen:
        settings.may_shorten_peer_timeout = True
    return Reading(settings, sources, warnings + _check_together(settings))


def read_for_job(flags: Mapping[str, str | None]) -> Reading:
    """With our own environment, and with what a Kubernetes operator has put into it."""
    reading = read(flags, os.environ)
    if reading.settings.nnodes or reading.settings.nproc_per_node:
        from rankguard_launcher.sites import operators

        if offers := operators.offers(os.environ):
            return read(flags, os.environ, offers)
    return reading


def state_dir(flags: Mapping[str, str | None], environ: Mapping[str, str]) -> str:
    """For those that only read records, and so need not mind other settings."""
    names = ("RANKGUARD_STATE_DIR", "RANKGUARD_CONFIG", "XDG_STATE_HOME")
    if folder := read(flags, {n: environ[n] for n in names if n in environ}).settings.state_dir:
        return folder
    raise Refusal("the state folder is off, so there are no records", 1)


def _files(given: str) -> list[Offers]:
    paths = [values.path(given.strip())] if given.strip() else []
    paths += [config.SITE] if os.path.exists(config.SITE) else []
    metavars = {option.flag[2:]: option.metavar for option in OPTIONS if option.name != "config"}
    return [] if given.lower() == "off" else [config.read(path, metavars) for path in paths]


def _parse(option: Option, text: str) -> Any:
    if text.lower() != "off":
        return option.parse(text)
    if option.off is NEVER_OFF:
        raise ValueError("it cannot be off, or the job might never end")
    return option.off


def _unknown_variables(environ: Mapping[str, str]) -> list[str]:
    known = [option.variable for option in OPTIONS] + _KEYS
    warnings = []
    for name in environ:
        if name.startswith(_PREFIX) and name not in (*known, *_EXPORTED):
            if "KUBERNETES_PORT" in environ and re.search("_SERVICE_HOST$|_PORT(_|$)", name):
                continue  # of a Service that is named after us
            import difflib

            rest, rests = name[len(_PREFIX) :].upper(), [one[len(_PREFIX) :] for one in known]
            nearest = difflib.get_close_matches(rest, rests, 1, 0.5)
            advice = "".join(f"; did you mean {_PREFIX}{one}?" for one in nearest)
            warnings.append(f"{name} is not a setting{advice}")
    return warnings


def _choose_kind(settings: Settings, ranking: Mapping[str, int]) -> None:
    """Between --each and --serve, the stronger source wins. Of two variables, --each does."""
    if settings.each and settings.serve:
        if ranking["each"] == ranking["serve"] == 0:
            raise Refusal("--each runs the command on every rank, and --serve once: drop one")
        settings.each = ranking["each"] <= ranking["serve"]
        settings.serve = not settings.each
    servers = settings.leader, settings.follower, settings.stop_helper, settings.server
    settings.serve |= settings.hold or any(servers)


def _check_together(settings: Settings) -> list[str]:
    other_server = settings.leader or settings.server
    if settings.hold and (settings.each or other_server):
        raise Refusal("--hold is for the built-in servers: drop --each, --server and --leader")
    if settings.each and settings.serve:
        raise Refusal("--each has no servers: drop --server, --leader, --follower, --stop-helper")
    if settings.stdin_rank and settings.serve:
        raise Refusal("--stdin-rank is not for a served job, whose task gets standard input")
    stall = settings.has_stall_timeout
    idle = {
        "--straggler-timeout does nothing in a served job": (
            settings.straggler_timeout < math.inf and settings.serve
        ),
        "--node-rank does nothing without --nnodes": (
            settings.node_rank is not None and not settings.nnodes and not settings.nproc_per_node
        ),
        "--spare does nothing without --max-restarts": settings.spare and not settings.may_restart,
        "--restart-window does nothing without --max-restarts": (
            settings.restart_window < math.inf and not settings.max_restarts
        ),
        "--stall-file does nothing without --stall-timeout": settings.stall_file and not stall,
        "with another server, --stall-timeout needs --progress-pattern or --stall-file": (
            stall and other_server and not (settings.progress_pattern or settings.stall_file)
        ),
    }
    for option in OPTIONS:
        if option.name in (*_OF_RESTARTS, "on_restart") and getattr(settings, option.name):
            idle[f"{option.flag} does nothing without --max-restarts"] = not settings.max_restarts
    return [warning for warning, applies in idle.items() if applies]
