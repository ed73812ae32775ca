"""Reading one setting's text. Each function raises ValueError, which says what it expects."""

import math
import os
import re
import shlex
import signal
from collections.abc import Callable
from typing import Any

MAX_LOCAL_RANKS = 4096
AUTO = "auto"
_DRIVER_WAIT = 60
_NUMBER = r"(\d+\.?\d*|\.\d+)"
_UNITS = rf"(?:{_NUMBER}d)?(?:{_NUMBER}h)?(?:{_NUMBER}m)?(?:{_NUMBER}s)?"
_CLOCKS = {  # Slurm's spellings, and what each field is worth
    r"(\d+):([0-5]?\d)": (60, 1),
    r"(\d+):([0-5]?\d):([0-5]?\d)": (3600, 60, 1),
    r"(\d+)-(\d\d?)(?::([0-5]?\d))?(?::([0-5]?\d))?": (86400, 3600, 60, 1),
}


def duration(text: str) -> float:
    for pattern, worth in {_NUMBER: (1,), _UNITS: (86400, 3600, 60, 1), **_CLOCKS}.items():
        if match := re.fullmatch(pattern, text.lower(), re.ASCII):
            seconds = sum(float(n or 0) * w for n, w in zip(match.groups(), worth, strict=True))
            if 0 < seconds < math.inf:
                return seconds
    raise ValueError("expected a positive duration such as 90, 2.5, 90s, 5m, 1h30m or 01:30:00")


def duration_with_unit(text: str) -> float:
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f"Slurm's bare numbers are minutes, so give a unit: {text}s or {text}m")
    return duration(text)


def integer(low: int, high: int = 2**62) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if re.fullmatch(r"[0-9]{1,19}", text) and low <= int(text) <= high:
            return int(text)
        limit = f"to {high}" if high < 2**62 else "up"
        raise ValueError(f"expected a whole number from {low} {limit}")

    return parse


def choice(**meanings: Any) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if text.lower() not in meanings:
            raise ValueError(f"expected one of: {', '.join(meanings)}")
        return meanings[text.lower()]

    return parse


def signal_number(text: str) -> int:
    for member in set(signal.Signals) - {signal.SIGKILL, signal.SIGSTOP}:
        if text.upper() in (member.name, member.name[3:], str(member.value)):
            return member.value
    raise ValueError("expected a signal that a program can handle, such as USR1")


def path(text: str) -> str:
    """A shell leaves ~ alone in quotes, and after a flag's equals sign."""
    return os.path.abspath(os.path.expanduser(text))


def command(text: str) -> list[str]:
    words = shlex.split(text)
    if not words[0]:
        raise ValueError("expected a command")
    return words


def duration_or_auto(text: str) -> float | str:
    return AUTO if text.lower() == AUTO else duration(text)


def pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"expected a regular expression ({error})") from None
    return text


def number_ranges(example: str) -> Callable[[str], list[list[int]]]:
    def parse(text: str) -> list[list[int]]:
        one = r" *([0-9]{1,9})(?: *- *([0-9]{1,9}))? *"
        found = [re.fullmatch(one, part) for part in text.split(",")]
        ranges = [[int(match[1]), int(match[2] or match[1])] for match in found if match]
        if len(ranges) < len(found) or any(first > last for first, last in ranges):
            raise ValueError(f"expected numbers and rising ranges, such as {example}")
        return ranges

    return parse


def failure_codes(text: str) -> list[list[int]]:
    ranges = number_ranges("1,64-78")(text)
    if not all(first > 0 and last < 256 for first, last in ranges):
        raise ValueError("expected exit codes from 1 to 255")
    return ranges


def delay(text: str) -> float:
    return 0 if re.fullmatch(r"0+\.?0*[hms]?", text) else duration(text)


def nodes(text: str) -> list[int]:
    found = re.fullmatch(r"([0-9]{1,6})(?::([0-9]{1,6}))?", text)
    if not found or not 0 < int(found[1]) <= int(found[2] or found[1]):
        raise ValueError("expected a number of hosts, or MIN:MAX such as 2:4")
    return [int(found[1]), int(found[2] or found[1])]


def ranks(text: str) -> int:
    if text.lower() not in ("auto", "cpu", "gpu"):
        return integer(1, MAX_LOCAL_RANKS)(text)
    from rankguard_launcher.system import gpus, patience

    try:
        devices = 0 if text.lower() == "cpu" else patience.Call(gpus.count).result(_DRIVER_WAIT)
    except TimeoutError:
        raise ValueError(f"NVIDIA's driver has not answered in {_DRIVER_WAIT} s") from None
    if text.lower() == "gpu" and not devices:
        raise ValueError("NVIDIA's driver shows no GPU here, so give a number")
    return devices or len(os.sched_getaffinity(0))


def endpoint(text: str) -> tuple[str, int]:
    name = r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?"
    found = re.fullmatch(rf"(?:\[([\w:.%]{{2,60}})\]|({name}))(?::([0-9]{{1,5}}))?", text, re.ASCII)
    if not found or not 0 < (port := int(found[3] or 29400)) < 65536:
        raise ValueError("expected HOST:PORT, such as node1:29400 or [fd00::1]:29400")
    return found[1] or found[2], port


switch = choice(on=True, true=True, yes=True, false=False, no=False, **{"1": True, "0": False})
