"""The subcommands' command lines."""

import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

import click

from rankguard_launcher.commands import display, flags, jobs, options
from rankguard_launcher.model import protocol, text
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sinks import store

Function = Callable[..., None]

group = click.Group("rankguard", context_settings={"help_option_names": ["-h", "--help"]})
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


class _Path(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if value.startswith("--"):
            self.fail(f"it needs a path before {value}.", param, ctx)
        return str(value)


def _path(flag: str, metavar: str, words: str, **more: Any) -> Callable[[Function], Function]:
    return click.option(flag, type=_Path(), metavar=metavar, help=words, **more)


def _state_dir(context: click.Context | None, _: object, given: str | None) -> str:
    config = context.meta.get("config") if context else None
    return options.state_dir({"state_dir": given, "config": config}, os.environ)


def _complete(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    known = store.ids(context.params.get("state_dir") or _state_dir(None, None, None))
    return [job_id for job_id in known if job_id.startswith(typed)][-20:]


_JOB = "JOB is the id that `rankguard status` lists, or the id that the scheduler gave the job."
_job = click.argument("job", required=False, shell_complete=_complete)


def _state_dir_option(function: Function) -> Function:
    def note(context: click.Context, _: object, given: str | None) -> None:
        context.meta["config"] = given

    folder = _path("--state-dir", "DIR", "Look for jobs in this folder.", callback=_state_dir)
    early = {"is_eager": True, "expose_value": False, "callback": note}
    config = _path("--config", "FILE", "Read the state folder from this TOML file.", **early)
    return config(folder(function))


def _about_a_job(function: Function) -> click.Command:
    return group.command(epilog=_JOB)(_job(_state_dir_option(_json(function))))


@_about_a_job
@click.option("--all", "everything", is_flag=True, help="List every job, not only the latest ten.")
@click.option("--watch", is_flag=True, help="Keep the table of ranks current until the job ends.")
def status(job: str | None, state_dir: str, as_json: bool, everything: bool, watch: bool) -> None:
    """List your jobs. Show the ranks of JOB, or of the latest job that is running."""
    from rankguard_launcher.commands import status

    if watch:
        status.watch(state_dir, job, as_json)
    else:
        status.status(state_dir, job, everything, as_json)


@_about_a_job
@click.option(
    "--trace", is_flag=True, help="Print each step that rankguard took, for a bug report."
)
@click.option("--hosts", is_flag=True, help="List the hosts on which your jobs have failed.")
@_path("--html", "FILE", "Write the report as one web page, with charts.")
def report(
    job: str | None, state_dir: str, as_json: bool, trace: bool, hosts: bool, html: str | None
) -> None:
    """Show how JOB, or the latest job, ended and why. JOB may also be the file of a record."""
    from rankguard_launcher.commands.report import report, show_trace

    if html is not None and (hosts or trace or as_json):
        raise Refusal("--html writes one job's page, so it takes no --hosts, --trace or --json")
    if hosts and (job or trace):
        raise Refusal("--hosts is about all kept records, so it takes no JOB and no --trace")
    if hosts:
        from rankguard_launcher.commands import bad_hosts

        found = (record for _, record in jobs.matching(state_dir, None))
        rows = bad_hosts.by_host(record for record in found if not isinstance(record, str))
        display.show_json(rows) if as_json else bad_hosts.show_hosts(rows)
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
    elif html is not None:
        from rankguard_launcher.commands import page

        page.write(os.path.expanduser(html), record, word)
    elif as_json:
        display.show_json(record | {"status": word})
    else:
        report(record, word)


@_about_a_job
@click.option("--native", is_flag=True, help="Show C, C++ and Fortran frames too.")
def stacks(job: str | None, state_dir: str, as_json: bool, native: bool) -> None:
    """Show which line each rank is at, in JOB or in the latest job that is running."""
    from rankguard_launcher.drivers.hub.survey import stacks_text

    view = jobs.ask(state_dir, jobs.find(state_dir, job, live=True), protocol.Query(True, native))
    if as_json:
        display.show_json(view)
        return
    facts = {rank["rank"]: rank for rank in view["ranks"]}
    display.show(stacks_text(facts).rstrip() or f"no stacks: the job is {view['stage']}")
    if silent := [number for number, rank in facts.items() if not rank["answered"]]:
        display.show(f"\nno answer from {text.ranks(silent)}")
    if not native and any("no Python stack;" in one.get("stack", "") for one in facts.values()):
        display.show("\nFor the stacks of C, C++ and Fortran, add --native.")


@_about_a_job
@click.option("--now", is_flag=True, help="Send SIGTERM to the ranks, and end the job.")
@click.option("--kill", is_flag=True, help="Kill the job at once, with no time to save.")
def stop(job: str | None, state_dir: str, as_json: bool, now: bool, kill: bool) -> None:
    """Ask JOB, or the latest job that is running, to save and stop.

    That needs a program that calls should_stop(), or handles the signal in --notice-signal.
    For any other program, add --now.
    """
    record = jobs.find(state_dir, job, live=True)
    sent = "KILL" if kill else "TERM" if now else "a stop notice"
    messages = {
        "KILL": protocol.Signalled(signal.SIGKILL, again=True, why="rankguard stop --kill was run"),
        "TERM": protocol.Signalled(signal.SIGTERM, why="rankguard stop --now was run"),
    }
    jobs.ask(state_dir, record, messages.get(sent) or protocol.Noticed("rankguard stop was run"))
    if as_json:
        display.show_json({"id": record["id"], "sent": sent})
    else:
        display.show(f"sent {sent} to job {record['id']}")
        if sent == "TERM":
            wait = "A program that catches it has the job's --checkpoint-timeout to exit"
            display.show(f"{wait}. To end it at once, run: rankguard stop --kill")
        elif sent != "KILL":
            display.show("If the program does not check for one, run: rankguard stop --now")


@group.command(epilog=_JOB)
@_job
@_state_dir_option
@click.option("--rank", type=click.IntRange(0), metavar="R", help="Print only this rank's output.")
@click.option("--follow", "-f", is_flag=True, help="Go on printing until the job ends.")
def logs(job: str | None, state_dir: str, rank: int | None, follow: bool) -> None:
    """Print the output of JOB, or of the latest job. The job must have had --log-dir."""
    from rankguard_launcher.commands.logs import logs

    logs(state_dir, jobs.find(state_dir, job, live=follow), rank, follow)


@group.command(context_settings={"ignore_unknown_options": True})
@click.argument("job_flags", nargs=-1, type=click.UNPROCESSED)
@_path("--config", "FILE", "Read settings from this TOML file.")
@_path("--state-dir", "DIR", "Keep the records of jobs in this folder.")
@_json
def doctor(job_flags: tuple[str, ...], as_json: bool, **paths: str | None) -> None:
    """List the settings that you have set, check this host's MPI and GPUs, and run a small job.

    To check every host, run it under srun or mpirun. It also takes the flags of a job, and then
    shows what they set.
    """
    from rankguard_launcher.commands import doctor, start
    from rankguard_launcher.sites import placement

    placement.forget_outer_job(os.environ)
    given, command = flags.split(list(job_flags))
    if command:
        raise click.UsageError(f"doctor takes the flags of a job, but no command: {command[0]}")
    flags.count(given)
    reading, place = options.read_for_job(paths | given), placement.detect(os.environ)
    start.check_interface(reading.settings)
    os.environ["RANKGUARD_STATE_DIR"] = reading.settings.state_dir or "off"
    settings = doctor.settings_in_force(reading)
    if place.rank == 0 and not as_json:  # first, so that the findings of all hosts stand together
        if chosen := [row for row in settings if row[-1] != "default"]:
            display.table([("SETTING", "VALUE", "FROM"), *chosen])
        display.show(f"All {'other ' * bool(chosen)}settings have their defaults.\n")
    findings, host = list(doctor.examine(reading, place)), socket.gethostname()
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
    sys.exit(any(finding.level == "problem" for finding in findings))
