"""The subcommands' command lines."""

import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

import click

from rankguard_launcher.commands import display, jobs, options
from rankguard_launcher.commands.flags import GroupedHelp, read_settings, setting_flags
from rankguard_launcher.model import protocol, text
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sinks import store

group = click.Group("rankguard", context_settings={"help_option_names": ["-h", "--help"]})
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def _state_dir(context: click.Context | None, _: object, given: str | None) -> str:
    names = ("RANKGUARD_STATE_DIR", "RANKGUARD_CONFIG", "XDG_STATE_HOME")
    environ = {name: os.environ[name] for name in names if name in os.environ}
    flags = {"state_dir": given, "config": context.meta.get("config") if context else None}
    if folder := options.read(flags, environ).settings.state_dir:
        return folder
    raise Refusal("the state folder is off, so there are no records", 1)


def _complete(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    known = store.ids(context.params.get("state_dir") or _state_dir(None, None, None))
    return [job_id for job_id in known if job_id.startswith(typed)][-20:]


_job = click.argument("job", required=False, shell_complete=_complete)


def _state_dir_option(function: Callable[..., None]) -> Callable[..., None]:
    def note(context: click.Context, _: object, given: str | None) -> None:
        context.meta["config"] = given

    help = "Where records are kept."
    function = click.option("--state-dir", metavar="DIR", callback=_state_dir, help=help)(function)
    early: dict[str, Any] = {"is_eager": True, "expose_value": False, "callback": note}
    return click.option("--config", metavar="FILE", help="Or read that here.", **early)(function)


def _about_a_job(function: Callable[..., None]) -> click.Command:
    return group.command()(_job(_state_dir_option(_json(function))))


@_about_a_job
@click.option("--all", "everything", is_flag=True, help="List every job, not only the latest ten.")
@click.option("--watch", is_flag=True, help="Keep the table of ranks current until the job ends.")
def status(job: str | None, state_dir: str, as_json: bool, everything: bool, watch: bool) -> None:
    """List jobs, and show the latest running one's ranks. JOB is our id or a scheduler's."""
    from rankguard_launcher.commands import status

    if watch:
        status.watch(state_dir, job, as_json)
    else:
        status.status(state_dir, job, everything, as_json)


@_about_a_job
@click.option("--trace", is_flag=True, help="Print the hub's events and orders instead.")
@click.option("--hosts", is_flag=True, help="Count first causes by host, over all kept records.")
def report(job: str | None, state_dir: str, as_json: bool, trace: bool, hosts: bool) -> None:
    """Show how the latest job ended, and why. JOB is our id, a scheduler's, or a record."""
    from rankguard_launcher.commands import attempts
    from rankguard_launcher.commands.report import report, show_trace

    if hosts and (job or trace):
        raise Refusal("--hosts is about all kept records, so it takes no JOB and no --trace")
    if hosts:
        found = (record for _, record in jobs.matching(state_dir, None))
        rows = attempts.by_host(record for record in found if not isinstance(record, str))
        display.show_json(rows) if as_json else attempts.show_hosts(rows)
        return
    if job and os.path.isfile(job := os.path.expanduser(job)):
        try:
            record = store.load(job)
        except (OSError, ValueError) as error:
            raise Refusal(f"cannot read {job}: {error}", 1) from None
        word = record["status"]
    else:
        record = jobs.find(state_dir, job)
        word = jobs.status_of(state_dir, record)
    if trace:
        show_trace(state_dir, record, as_json)
    elif as_json:
        display.show_json(record | {"status": word})
    else:
        report(record, word)


@_about_a_job
@click.option("--native", is_flag=True, help="Show C, C++ and Fortran frames too.")
def stacks(job: str | None, state_dir: str, as_json: bool, native: bool) -> None:
    """Show the latest running job's Python stacks, grouped. JOB is our id or a scheduler's."""
    from rankguard_launcher.drivers.hub.survey import stacks_text

    view = jobs.ask(state_dir, jobs.find(state_dir, job, live=True), protocol.Query(True, native))
    if as_json:
        display.show_json(view)
        return
    facts = {rank["rank"]: rank for rank in view["ranks"]}
    display.show(stacks_text(facts).rstrip() or f"no stacks: the job is {view['stage']}")
    if silent := [number for number, rank in facts.items() if not rank["answered"]]:
        display.show(f"\nno answer from {text.ranks(silent)}")


@_about_a_job
@click.option("--now", is_flag=True, help="End it as TERM would, instead of giving notice.")
@click.option("--kill", is_flag=True, help="Kill it at once, with no time to save.")
def stop(job: str | None, state_dir: str, as_json: bool, now: bool, kill: bool) -> None:
    """Give the latest running job a stop notice. JOB is our id or a scheduler's."""
    record = jobs.find(state_dir, job, live=True)
    sent = "KILL" if kill else "TERM" if now else "a stop notice"
    messages = {
        "KILL": protocol.Signalled(signal.SIGKILL, again=True),
        "TERM": protocol.Signalled(signal.SIGTERM),
    }
    jobs.ask(state_dir, record, messages.get(sent) or protocol.Noticed("rankguard stop was run"))
    if as_json:
        display.show_json({"id": record["id"], "sent": sent})
    else:
        display.show(f"sent {sent} to job {record['id']}")
        if sent == "TERM":
            wait = "a program that catches it has the job's --checkpoint-timeout to exit"
            display.show(f"{wait}; stop --kill does not wait")


@group.command()
@_job
@_state_dir_option
@click.option("--rank", type=click.IntRange(0), metavar="R", help="Only this rank, with no labels.")
@click.option("--follow", "-f", is_flag=True, help="Go on printing until the job ends.")
def logs(job: str | None, state_dir: str, rank: int | None, follow: bool) -> None:
    """Print the latest job's output from --log-dir. JOB is our id or a scheduler's."""
    from rankguard_launcher.commands.logs import logs

    logs(state_dir, jobs.find(state_dir, job, live=follow), rank, follow)


@group.command(cls=GroupedHelp, params=setting_flags())
@_json
def doctor(as_json: bool, **flags: Any) -> None:
    """Check MPI, the launcher and the settings, and run a small job. Under srun, on every host."""
    from rankguard_launcher.commands import doctor
    from rankguard_launcher.sites import placement

    placement.forget_outer_job(os.environ)
    reading, place = read_settings(flags), placement.detect(os.environ)
    os.environ["RANKGUARD_STATE_DIR"] = reading.settings.state_dir or "off"
    findings, host = list(doctor.examine(reading, place)), socket.gethostname()
    settings = doctor.settings_in_force(reading)
    local_ranks = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
    speaks = next((os.environ[name] for name in local_ranks if name in os.environ), "0") == "0"
    if speaks and as_json:
        values = {flag: {"value": value, "source": source} for flag, value, source in settings}
        display.show_json(
            {"host": host, "findings": [f._asdict() for f in findings], "settings": values}
        )
    elif speaks:
        rows = []
        for finding in findings:
            rows.append((host, finding.level, finding.subject, finding.text))
            rows += [(host, "", "", f"fix: {finding.fix}")] if finding.fix else []
        display.table(rows)
        if place.rank == 0:
            display.show()
            display.table([("SETTING", "VALUE", "FROM"), *settings])
    sys.exit(any(finding.level == "problem" for finding in findings))
