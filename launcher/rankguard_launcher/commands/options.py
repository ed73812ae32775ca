"""Reading settings: a flag beats its variable, the alias, the user's file, and the site's."""

import math
import os
import re
import shlex
import signal
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rankguard_launcher.commands import config
from rankguard_launcher.model import masking
from rankguard_launcher.model.settings import HOOK_VARIABLE, LONG_GRACE, Settings
from rankguard_launcher.model.text import Refusal

MAX_LOCAL_RANKS = 4096
_AUTO = "auto"
_DRIVER_WAIT = 60
_NUMBER = r"(\d+\.?\d*|\.\d+)"
_UNITS = rf"(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?"
_CLOCKS = {  # Slurm's spellings, and what each field is worth
    r"(\d+):([0-5]?\d)": (60, 1),
    r"(\d+):([0-5]?\d):([0-5]?\d)": (3600, 60, 1),
    r"(\d+)-(\d\d?)(?::([0-5]?\d))?(?::([0-5]?\d))?": (86400, 3600, 60, 1),
}


def _duration(text: str) -> float:
    for pattern, worth in {_NUMBER: (1,), _UNITS: (3600, 60, 1), **_CLOCKS}.items():
        if match := re.fullmatch(pattern, text.lower(), re.ASCII):
            seconds = sum(float(n or 0) * w for n, w in zip(match.groups(), worth, strict=True))
            if 0 < seconds < math.inf:
                return seconds
    raise ValueError("expected a positive duration such as 90, 2.5, 90s, 5m, 1h30m or 01:30:00")


def _duration_with_unit(text: str) -> float:
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f"Slurm's bare numbers are minutes, so give a unit: {text}s or {text}m")
    return _duration(text)


def _integer(low: int, high: int = 2**62) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if re.fullmatch(r"[0-9]{1,19}", text) and low <= int(text) <= high:
            return int(text)
        limit = f"to {high}" if high < 2**62 else "up"
        raise ValueError(f"expected a whole number from {low} {limit}")

    return parse


def _choice(**meanings: Any) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if text.lower() not in meanings:
            raise ValueError(f"expected one of: {', '.join(meanings)}")
        return meanings[text.lower()]

    return parse


def _signal(text: str) -> int:
    for member in set(signal.Signals) - {signal.SIGKILL, signal.SIGSTOP}:
        if text.upper() in (member.name, member.name[3:], str(member.value)):
            return member.value
    raise ValueError("expected a signal that a program can handle, such as USR1")


def _path(text: str) -> str:
    """A shell leaves ~ alone in quotes, and after a flag's equals sign."""
    return os.path.abspath(os.path.expanduser(text))


def _command(text: str) -> list[str]:
    words = shlex.split(text)
    if not words[0]:
        raise ValueError("expected a command")
    return words


def _duration_or_auto(text: str) -> float | str:
    return _AUTO if text.lower() == _AUTO else _duration(text)


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"expected a regular expression ({error})") from None
    return text


def _ranges(example: str) -> Callable[[str], list[list[int]]]:
    def parse(text: str) -> list[list[int]]:
        one = r" *([0-9]{1,9})(?: *- *([0-9]{1,9}))? *"
        found = [re.fullmatch(one, part) for part in text.split(",")]
        ranges = [[int(match[1]), int(match[2] or match[1])] for match in found if match]
        if len(ranges) < len(found) or any(first > last for first, last in ranges):
            raise ValueError(f"expected numbers and rising ranges, such as {example}")
        return ranges

    return parse


def _delay(text: str) -> float:
    return 0 if re.fullmatch(r"0+\.?0*[hms]?", text) else _duration(text)


def _nodes(text: str) -> list[int]:
    found = re.fullmatch(r"([0-9]{1,6})(?::([0-9]{1,6}))?", text)
    if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
        raise ValueError("expected a number of hosts, or MIN:MAX such as 2:4")
    return [int(found[1]), int(found[2] or found[1])]


def _ranks(text: str) -> int:
    if text.lower() not in ("auto", "cpu", "gpu"):
        return _integer(1, MAX_LOCAL_RANKS)(text)
    from rankguard_launcher.system import gpus, patience

    try:
        devices = 0 if text.lower() == "cpu" else patience.Call(gpus.count).result(_DRIVER_WAIT)
    except TimeoutError:
        raise ValueError(f"NVIDIA's driver has not answered in {_DRIVER_WAIT} s") from None
    if text.lower() == "gpu" and not devices:
        raise ValueError("NVIDIA's driver shows no GPU here, so give a number")
    return devices or len(os.sched_getaffinity(0))


def _endpoint(text: str) -> tuple[str, int]:
    name = r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?"
    found = re.fullmatch(rf"(?:\[([\w:.%]{{2,60}})\]|({name}))(?::([0-9]{{1,5}}))?", text, re.ASCII)
    if not found or not 0 < (port := int(found[3] or 29400)) < 65536:
        raise ValueError("expected HOST:PORT, such as node1:29400 or [fd00::1]:29400")
    return found[1] or found[2], port


_switch = _choice(on=True, true=True, yes=True, false=False, no=False, **{"1": True, "0": False})
_NEVER_OFF = object()


class Option(NamedTuple):
    name: str
    metavar: str  # empty for a switch
    parse: Callable[[str], Any]
    off: Any
    help: str
    alias: str = ""

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return "RANKGUARD_" + self.name.upper()


def _timeout(name: str, help: str) -> Option:
    return Option(name, "TIME", _duration, math.inf, help)


# fmt: off
BY_TASK = {
  "Most jobs": [
    Option("each", "", _switch, False, "Also give every rank torchrun's variables, such as RANK."),
    Option("serve", "", _switch, False, "Run the command once, and let it send work to the ranks."),
    Option("stall_timeout", "TIME", _duration_or_auto, math.inf,
           "End a job with no progress for this long; or auto."),
    Option("max_restarts", "N", _integer(0), 0, "Fresh worlds to start after a failure."),
    Option("log_dir", "DIR", _path, None, "Also keep each rank's output in files here."),
    Option("config", "FILE", _path, None, "Read settings from this TOML file."),
  ],
  "One command on each host": [
    Option("nnodes", "N|MIN:MAX", _nodes, None, "How many hosts run this command."),
    Option("nproc_per_node", "N|gpu", _ranks, None, "Ranks on each host; or gpu, cpu, auto."),
    Option("rdzv_endpoint", "HOST:PORT", _endpoint, None, "Where the hosts meet."),
    Option("node_rank", "N", _integer(0), None, "This host's number, if not as it joins."),
    Option("rdzv_id", "NAME", str, None, "The job's name, if the hosts' commands differ."),
    Option("spare", "", _switch, False, "This host waits to take a lost host's place."),
    Option("last_call", "TIME", _delay, 0, "With MIN:MAX: the wait for one more host."),
  ],
  "Placement": [
    Option("bind", "core|numa", _choice(core="core", numa="numa"), None,
           "Give each rank its own cores, or its NUMA node."),
    Option("interface", "NAME", str, None, "The network interface between hosts."),
    Option("stdin_rank", "N", _integer(0), None, "The one rank that gets standard input."),
  ],
  "Hangs and health": [
    Option("stall_action", "abort|warn", _choice(abort="abort", warn="warn"), "warn",
           "What a stall does."),
    _timeout("stall_start_timeout", "The stall timeout before the first progress."),
    Option("stall_file", "PATH", _path, None, "A change to this file counts as progress."),
    Option("progress_pattern", "REGEX", _pattern, None, "Only lines that match are progress."),
    Option("trace_mpi", "", _switch, False, "Record whom each rank waits for in MPI."),
    _timeout("straggler_timeout", "Time for the rest once one rank has exited 0."),
    Option("watch_hardware", "on|off", _switch, False, "Watch GPUs and InfiniBand ports."),
    Option("probe", "CMD", str, None, "A health check: a shell command, run on each host."),
    _timeout("probe_interval", "Time between probes, and for each to answer."),
    Option("probe_retries", "N", _integer(1), 1, "Failed probes in a row that fail the job."),
    _timeout("probe_start_period", "Time in which probes may fail, until one succeeds."),
  ],
  "Restarts": [
    Option("warm", "", _switch, False, "Keep each rank's next process ready, and loaded."),
    Option("checkpoint_dir", "DIR", _path, None,
           "Between attempts, move incomplete checkpoints here aside."),
    _timeout("restart_window", "Count only the restarts of this long."),
    Option("restart_delay", "TIME", _delay, 0, "The wait before a restart. It doubles each time."),
    Option("no_restart_on", "CODES", _ranges("2,64-78"), None, "Exit codes that are final."),
    Option("max_failed_starts", "N", _integer(1), 0,
           "Give up after N attempts in a row that made no progress."),
    Option("min_nodes", "N", _integer(1), 0, "With no spare, restart on fewer hosts, down to N."),
    Option("on_restart", "CMD", str, None, "A shell command, run before each restart."),
  ],
  "Stopping early": [
    Option("exit_after", "TIME", _duration_with_unit, math.inf, "Stop notice after this run time."),
    Option("exit_margin", "TIME", _duration_with_unit, math.inf,
           "Stop notice this long before the scheduler's time limit."),
    Option("exit_every_steps", "N", _integer(1), 0, "Stop notice at each multiple of N steps."),
    Option("notice_signal", "SIG", _signal, None, "On a stop notice, also send this signal."),
    Option("early_exit_code", "N", _integer(0, 255), 0, "The code of a job that left on a notice."),
    Option("ok_after_notice", "CODES", _ranges("1,64-78"), None,
           "After a stop notice, these exit codes mean a clean stop."),
    Option("requeue", "N", _integer(0), 0,
           "Slurm requeues after an early stop, pre-emption, the time limit or a lost node."),
  ],
  "Output, records and trackers": [
    Option("label", "", _switch, False, "Put [rank] before each line."),
    Option("show_ranks", "RANKS", _ranges("0,4-7"), None,
           "Show only these ranks' output, such as 0,4-7."),
    Option("report", "FILE", _path, None, "Also write the record here."),
    Option("state_dir", "DIR", _path, None, "Where records are kept."),
    Option("mlflow", "", _switch, False, "Own an MLflow run for this job."),
    Option("wandb", "", _switch, False, "Give this job's Weights & Biases run its true ending."),
    Option("metrics", "FILE", _path, None, "Keep a Prometheus text file of the job's state."),
    Option("on_exit", "CMD", str, None, "A shell command, run when the job has ended."),
  ],
  "Deadlines": [
    Option("stop_timeout", "TIME", _duration, _NEVER_OFF,
           "The shutdown deadline, from the task's exit or a failure.",
           "TLLM_LLMAPI_LAUNCH_STOP_TIMEOUT"),
    Option("shutdown_grace", "TIME", _duration, _NEVER_OFF,
           "For batches to drain, and for the task to react to a failure.",
           "TLLM_MGMN_SHUTDOWN_GRACE_SECONDS"),
    Option("term_grace", "TIME", _duration, _NEVER_OFF,
           f"From our TERM to our KILL: {LONG_GRACE}s, or in a served job",
           "TLLM_LLMAPI_LAUNCH_TERM_GRACE_SECONDS"),
    _timeout("checkpoint_timeout", "To save and exit after TERM, INT or HUP."),
    _timeout("startup_timeout", "For every rank to join."),
    _timeout("peer_timeout", "Silence after which a host counts as lost."),
    Option("hook_timeout", "TIME", _duration, _NEVER_OFF, "For --on-restart and --on-exit."),
  ],
  "Servers": [
    Option("hold", "", _switch, False, "With no command: hold a world open for clients."),
    Option("leader", "CMD", _command, None, "Another server for rank 0."),
    Option("follower", "CMD", _command, None, "Another server for the other ranks."),
    Option("stop_helper", "CMD", _command, None, "A command that stops that server."),
    Option("server", "trtllm", _choice(trtllm="trtllm"), None,
           "Stand in for TensorRT-LLM's trtllm-llmapi-launch."),
  ],
}
# fmt: on
OPTIONS = [option for some in BY_TASK.values() for option in some]
# Set by us, for ranks and hooks to read.
_EXPORTED = ["RANKGUARD_" + n for n in ("ATTEMPT", "JOB_ID", "RECORD", "EXIT_CODE", "SUMMARY")]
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
    values: dict[str, Any] = {}
    if os.path.isabs(home):  # a user may have no home
        values["state_dir"] = os.path.join(home, "rankguard")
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
        text = given if option.parse is _pattern else given.strip()
        try:
            values[option.name] = _parse(option, text)
            sources[option.name], ranking[option.name] = source, offers.index((source, given))
            if option.parse is _ranks:
                values["hosts_may_differ"] = text.isalpha()
        except ValueError as error:
            setting = source if source == option.flag else f"{source} ({option.flag})"
            problem = f"bad value {masking.script(text)!r} for {setting}: {error}"
            if option.name != "shutdown_grace" or source not in (option.variable, option.alias):
                raise Refusal(problem) from None
            warnings.append(f"{problem}; using {Settings.shutdown_grace} s")
    if values.get("stall_timeout") == _AUTO:
        values |= {"stall_timeout": math.inf, "learns_stall": True}
    settings = Settings(**values)
    _choose_kind(settings, ranking)
    if not settings.serve and "term_grace" not in values:
        settings.term_grace = LONG_GRACE
    if settings.may_restart and "peer_timeout" not in values:
        settings.may_shorten_peer_timeout = True
    return Reading(settings, sources, warnings + _check_together(settings))


def state_dir(flags: Mapping[str, str | None], environ: Mapping[str, str]) -> str:
    """For those that only read records, and so need not mind other settings."""
    names = ("RANKGUARD_STATE_DIR", "RANKGUARD_CONFIG", "XDG_STATE_HOME")
    if folder := read(flags, {n: environ[n] for n in names if n in environ}).settings.state_dir:
        return folder
    raise Refusal("the state folder is off, so there are no records", 1)


def _files(given: str) -> list[Offers]:
    paths = [_path(given.strip())] if given.strip() else []
    paths += [config.SITE] if os.path.exists(config.SITE) else []
    metavars = {option.flag[2:]: option.metavar for option in OPTIONS if option.name != "config"}
    return [] if given.lower() == "off" else [config.read(path, metavars) for path in paths]


def _parse(option: Option, text: str) -> Any:
    if text.lower() != "off":
        return option.parse(text)
    if option.off is _NEVER_OFF:
        raise ValueError("it cannot be off, or the job might never end")
    return option.off


def _unknown_variables(environ: Mapping[str, str]) -> list[str]:
    known = [option.variable for option in OPTIONS] + _KEYS
    warnings = []
    for name in environ:
        if name.startswith("RANKGUARD_") and name not in (*known, *_EXPORTED):
            if "KUBERNETES_PORT" in environ and re.search("_SERVICE_HOST$|_PORT(_|$)", name):
                continue  # of a Service that is named after us
            import difflib

            (nearest,) = difflib.get_close_matches(name.upper(), known, 1, 0)
            warnings.append(f"{name} is not a setting; did you mean {nearest}?")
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
