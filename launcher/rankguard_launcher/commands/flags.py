"""Reading a job's flags from its command line.

click would do, but it would add about 20 ms to every job's start. So only --help, shell
completion and the subcommands use click.
"""

from typing import NamedTuple

from rankguard_launcher.commands.option_table import OPTIONS
from rankguard_launcher.commands.values import MAX_LOCAL_RANKS
from rankguard_launcher.model.text import Refusal

SUBCOMMANDS = ("doctor", "logs", "report", "stacks", "status", "stop")
# Each with its name, and whether it needs a value.
KNOWN = {option.flag: (option.name, bool(option.metavar)) for option in OPTIONS}
KNOWN |= {"-n": ("count", True), "--version": ("version", False)}
KNOWN |= dict.fromkeys(("-h", "--help"), ("help", False))
_SIMILAR = 0.75


class Typed(NamedTuple):
    flags: dict[str, str]  # by name. A switch with no value has "on"
    command: list[str]


def split(words: list[str]) -> Typed:
    """Our flags end at `--`, or at the first word that is not a flag. Raises Refusal."""
    flags, rest = {}, list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        if (word := rest.pop(0)) == "--":
            break
        flag, has_value, value = word.partition("=")
        if word[:2] == "-n" and word[2:].isdecimal():
            flag, has_value, value = "-n", "=", word[2:]
        if flag not in KNOWN:
            raise usage_error(f"there is no flag {flag}.{_advice(flag, rest)}")
        name, needs_value = KNOWN[flag]
        if needs_value and not has_value:
            if not rest or rest[0].partition("=")[0] in (*KNOWN, "--"):
                raise usage_error(f"{flag} needs a value.")
            value = rest.pop(0)
        flags[name] = value if needs_value or has_value else "on"
    return Typed(flags, rest)


def count(flags: dict[str, str]) -> int | None:
    """The value of -n. Raises Refusal."""
    if (typed := flags.get("count")) is None:
        return None
    try:
        if 1 <= (number := int(typed)) <= MAX_LOCAL_RANKS:
            return number
    except ValueError:
        pass
    raise usage_error(f"-n needs a number of ranks from 1 to {MAX_LOCAL_RANKS}, and not {typed!r}.")


def usage_error(problem: str, command: str = "rankguard") -> Refusal:
    return Refusal(f"{problem}\nSee {command} --help.")


def similar(word: str, known: list[str]) -> list[str]:
    import difflib

    return difflib.get_close_matches(word, known, 1, _SIMILAR)


def _advice(flag: str, rest: list[str]) -> str:
    begun = [one for one in KNOWN if len(flag) > 3 and one.startswith(flag)]
    if meant := begun or similar(flag, list(KNOWN)):
        return f" Did you mean {' or '.join(meant)}?"
    subcommand = next((word for word in rest[:2] if word in SUBCOMMANDS), "")
    return f" If it is meant for {subcommand}, put it after that word." * bool(subcommand)
