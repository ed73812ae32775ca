"""The command line."""

import os
import signal
import sys
from typing import Any

import click

from rankguard_launcher import __version__
from rankguard_launcher.commands.flags import GroupedHelp, read_settings, setting_flags
from rankguard_launcher.commands.values import MAX_LOCAL_RANKS
from rankguard_launcher.model import text
from rankguard_launcher.model.text import Refusal

SUBCOMMANDS = ("doctor", "logs", "report", "stacks", "status", "stop")
_HELP = """Run a job on many ranks. If one fails, end them all and say which it was.

\b
  rankguard srun -N 2 -n 16 ./solver     in front of srun or mpirun
  srun -n 16 rankguard ./solver          inside srun or mpirun
  rankguard -n 4 python train.py         on this machine
  rankguard -n 4 --serve python task.py  once; it sends work to the ranks

To look at a job: rankguard status, stacks, logs or report. To end one: rankguard stop.
To check this host: rankguard doctor. Each has its own --help.
"""
_EPILOG = """You can also set --some-name with the variable RANKGUARD_SOME_NAME, or with the key
some-name in the --config file. Write a TIME as 90, 90s, 5m, 1h30m, 2d or 01:30:00, or write off.
Defaults are in brackets.
"""


def _complete(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    return [name for name in SUBCOMMANDS if name.startswith(typed)]


@click.command(
    cls=GroupedHelp,
    help=_HELP,
    epilog=_EPILOG,
    params=setting_flags(),
    context_settings={"allow_interspersed_args": False, "help_option_names": ["-h", "--help"]},
)
@click.option(
    "-n",
    "count",
    type=click.IntRange(1, MAX_LOCAL_RANKS),
    metavar="N",
    help="Start N ranks on this machine.",
)
@click.version_option(__version__, message="rankguard %(version)s")
@click.argument("command", nargs=-1, type=click.UNPROCESSED, shell_complete=_complete)
def launch(count: int | None, command: tuple[str, ...], **flags: Any) -> None:
    if not command and not read_settings(flags).settings.hold:
        raise click.UsageError("no command to run, as in: rankguard -n 4 python task.py")
    before = sys.argv[1 : -len(command)]
    if command and _is_subcommand(command[0], before):
        _run_subcommand([command[0], *before, *command[1:]])
        return
    from rankguard_launcher.commands import start
    from rankguard_launcher.sites import placement

    placement.forget_outer_job(os.environ)
    reading = read_settings(flags)
    reading.settings.owner = click.get_current_context().obj
    start.start(reading, count, list(command))


def _is_subcommand(word: str, before: list[str]) -> bool:
    """`logs` is not a reserved word, so a user's program of that name comes first."""
    if word != "logs":
        return word in SUBCOMMANDS and before[-1:] != ["--"]
    from rankguard_launcher.sites import placement
    from rankguard_launcher.system import programs

    has_flags = any(flag.startswith("-") and not flag.startswith("--state-dir") for flag in before)
    is_launched = bool(placement.detect(os.environ).launcher)  # which may look in this folder too
    return not (has_flags or programs.find(word) or (is_launched and programs.find("./logs")))


def _run_subcommand(arguments: list[str]) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    from rankguard_launcher.commands.group import group

    group.main(arguments, "rankguard", "_RANKGUARD_COMPLETE", standalone_mode=False)


def main(owner: int | None = None) -> None:
    try:
        typed = os.environ.get("COMP_WORDS", "").split()[1:2]
        completing = "_RANKGUARD_COMPLETE" in os.environ and typed and typed[0] in SUBCOMMANDS
        if completing or (sys.argv[1:] and _is_subcommand(sys.argv[1], [])):
            _run_subcommand(sys.argv[1:])
        else:
            launch.main(obj=owner, prog_name="rankguard", standalone_mode=False)
    except click.ClickException as error:
        refuse(Refusal(f"{error.format_message()}\nSee rankguard --help."))
    except click.Abort:
        sys.exit(130)
    except Refusal as refusal:
        refuse(refusal)


def refuse(refusal: Refusal) -> None:
    from rankguard_launcher.sinks import termination

    if refusal.code != 1:  # which is a subcommand's
        termination.write(str(refusal))
    click.echo(text.prefixed(str(refusal)), err=True, nl=False)
    sys.exit(refusal.code)
