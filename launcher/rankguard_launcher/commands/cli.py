"""The command line: a job to start, or a subcommand."""

import os
import signal
import sys
from typing import NoReturn

from rankguard_launcher import __version__
from rankguard_launcher.commands import flags, options
from rankguard_launcher.commands.flags import SUBCOMMANDS
from rankguard_launcher.model import codes, text
from rankguard_launcher.model.text import Refusal


def main(owner: int | None = None) -> None:
    try:
        if "_RANKGUARD_COMPLETE" in os.environ:
            typed = os.environ.get("COMP_WORDS", "").split()[1:2]
            _leave_to_click(sys.argv[1:], is_subcommand=bool(typed and typed[0] in SUBCOMMANDS))
        given, command = flags.split(sys.argv[1:])
        before = sys.argv[1 : len(sys.argv) - len(command)]
        if "help" in given:
            _leave_to_click(["--help"], is_subcommand=False)
        elif "version" in given:
            print(f"rankguard {__version__}")
        elif command and _is_subcommand(command[0], before):
            _leave_to_click([command[0], *before, *command[1:]], is_subcommand=True)
        else:
            if command and not before:
                _check_for_typo(command[0])
            _start(given, command, owner)
    except Refusal as refusal:
        refuse(refusal)


def refuse(refusal: Refusal) -> NoReturn:
    from rankguard_launcher.sinks import termination
    from rankguard_launcher.system.runtime import write_to_stderr

    if refusal.code != 1:  # which is a subcommand's
        termination.write(str(refusal))
    write_to_stderr(text.prefixed(str(refusal)))
    sys.exit(refusal.code)


def _start(given: dict[str, str], command: list[str], owner: int | None) -> None:
    from rankguard_launcher.commands import start
    from rankguard_launcher.sites import placement

    placement.forget_outer_job(os.environ)
    count, reading = flags.count(given), options.read_for_job(given)
    if not command and not reading.settings.hold:
        raise flags.usage_error("no command to run, as in: rankguard -n 4 python task.py")
    reading.settings.owner = owner
    start.start(reading, count, command)


def _is_subcommand(word: str, before: list[str]) -> bool:
    """`logs` is not a reserved word, so a user's program of that name comes first."""
    if word != "logs":
        return word in SUBCOMMANDS and before[-1:] != ["--"]
    has_flags = any(flag.startswith("-") and not flag.startswith("--state-dir") for flag in before)
    return not (has_flags or _is_program(word))


def _check_for_typo(word: str) -> None:
    """A mistyped subcommand must not leave a record, which would hide the user's latest job."""
    if "/" in word or _is_program(word):
        return
    for meant in flags.similar(word, [*SUBCOMMANDS, "--help", "--version"]):
        problem = f"command not found: {word}. Did you mean rankguard {meant}?"
        raise Refusal(f"{problem} For all commands, see rankguard --help.", codes.NOT_FOUND)


def _is_program(word: str) -> bool:
    from rankguard_launcher.sites import placement
    from rankguard_launcher.system import programs

    if programs.find(word):
        return True
    # A launcher may look in this folder too.
    return bool(programs.find(f"./{word}") and placement.detect(os.environ).launcher)


def _leave_to_click(arguments: list[str], is_subcommand: bool) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    import click

    from rankguard_launcher.commands import group, help

    command = group.group if is_subcommand else help.job_command()
    try:
        command.main(arguments, "rankguard", "_RANKGUARD_COMPLETE", standalone_mode=False)
    except click.ClickException as error:
        raise flags.usage_error(error.format_message(), f"rankguard {arguments[0]}") from None
    except click.Abort:
        sys.exit(130)
    sys.exit(0)
