"""The command line: a job to start, or a subcommand.

click takes a sixth of a small job's start to load. So only --help, shell completion and the
subcommands use it, and `split` reads a job's own flags.
"""

import os
import signal
import sys
from typing import NamedTuple, NoReturn

from rankguard_launcher import __version__
from rankguard_launcher.commands import options
from rankguard_launcher.commands.option_table import OPTIONS
from rankguard_launcher.commands.values import MAX_LOCAL_RANKS
from rankguard_launcher.model import text
from rankguard_launcher.model.text import Refusal

SUBCOMMANDS = ("doctor", "logs", "report", "stacks", "status", "stop")
_FLAGS = {option.flag: (option.name, bool(option.metavar)) for option in OPTIONS}
_FLAGS |= {"-n": ("count", True), "-h": ("help", False), "--help": ("help", False)}
_FLAGS |= {"--version": ("version", False)}  # each with its name, and whether it takes a value


class Typed(NamedTuple):
    flags: dict[str, str]  # by name. A switch has the value "on"
    command: list[str]


def main(owner: int | None = None) -> None:
    try:
        if "_RANKGUARD_COMPLETE" in os.environ:
            typed = os.environ.get("COMP_WORDS", "").split()[1:2]
            _leave_to_click(sys.argv[1:], is_subcommand=bool(typed and typed[0] in SUBCOMMANDS))
        flags, command = split(sys.argv[1:])
        before = sys.argv[1 : len(sys.argv) - len(command)]
        if "help" in flags:
            _leave_to_click(["--help"], is_subcommand=False)
        elif "version" in flags:
            print(f"rankguard {__version__}")
        elif command and _is_subcommand(command[0], before):
            _leave_to_click([command[0], *before, *command[1:]], is_subcommand=True)
        else:
            _start(flags, command, owner)
    except Refusal as refusal:
        refuse(refusal)


def split(words: list[str]) -> Typed:
    """Our flags end at `--`, or at the first word that is not a flag. Raises Refusal."""
    flags, rest = {}, list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        if (word := rest.pop(0)) == "--":
            break
        if word.startswith("--"):
            flag, has_value, value = word.partition("=")
        else:
            flag, has_value, value = word[:2], word[2:], word[2:]  # as in -n4
        if flag not in _FLAGS:
            raise usage_error(f"there is no flag {flag}.{_suggestion(flag)}")
        name, takes_value = _FLAGS[flag]
        if has_value and not takes_value:
            raise usage_error(f"{flag} takes no value.")
        if takes_value and not has_value:
            if not rest:
                raise usage_error(f"{flag} needs a value.")
            value = rest.pop(0)
        flags[name] = value if takes_value else "on"
    return Typed(flags, rest)


def usage_error(problem: str) -> Refusal:
    return Refusal(f"{problem}\nSee rankguard --help.")


def refuse(refusal: Refusal) -> NoReturn:
    from rankguard_launcher.sinks import termination
    from rankguard_launcher.system.runtime import write_to_stderr

    if refusal.code != 1:  # which is a subcommand's
        termination.write(str(refusal))
    write_to_stderr(text.prefixed(str(refusal)))
    sys.exit(refusal.code)


def _start(flags: dict[str, str], command: list[str], owner: int | None) -> None:
    from rankguard_launcher.commands import start
    from rankguard_launcher.sites import placement

    count = _count(flags.pop("count")) if "count" in flags else None
    placement.forget_outer_job(os.environ)
    reading = options.read_for_job(flags)
    if not command and not reading.settings.hold:
        raise usage_error("no command to run, as in: rankguard -n 4 python task.py")
    reading.settings.owner = owner
    start.start(reading, count, command)


def _count(typed: str) -> int:
    try:
        if 1 <= (count := int(typed)) <= MAX_LOCAL_RANKS:
            return count
    except ValueError:
        pass
    raise usage_error(f"-n needs a number of ranks from 1 to {MAX_LOCAL_RANKS}, and not {typed!r}.")


def _suggestion(flag: str) -> str:
    import difflib

    nearest = difflib.get_close_matches(flag, _FLAGS) if flag.startswith("--") else []
    return f" Did you mean {' or '.join(nearest)}?" if nearest else ""


def _is_subcommand(word: str, before: list[str]) -> bool:
    """`logs` is not a reserved word, so a user's program of that name comes first."""
    if word != "logs":
        return word in SUBCOMMANDS and before[-1:] != ["--"]
    from rankguard_launcher.sites import placement
    from rankguard_launcher.system import programs

    has_flags = any(flag.startswith("-") and not flag.startswith("--state-dir") for flag in before)
    is_launched = bool(placement.detect(os.environ).launcher)  # which may look in this folder too
    return not (has_flags or programs.find(word) or (is_launched and programs.find("./logs")))


def _leave_to_click(arguments: list[str], is_subcommand: bool) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    import click

    from rankguard_launcher.commands import flags, group

    command = group.group if is_subcommand else flags.job_command(SUBCOMMANDS)
    try:
        command.main(arguments, "rankguard", "_RANKGUARD_COMPLETE", standalone_mode=False)
    except click.ClickException as error:
        raise usage_error(error.format_message()) from None
    except click.Abort:
        sys.exit(130)
    sys.exit(0)
