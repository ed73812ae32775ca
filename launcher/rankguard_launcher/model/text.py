"""Words for people: numbers, ranges, and other people's text made safe for a terminal."""

import signal
from collections.abc import Iterable, Sequence

from rankguard_launcher.model import codes

FROM_STDOUT = "stdout: "  # before such a line among a rank's last


class Refusal(Exception):
    """A job cannot start. The message names the cause and the fix."""

    def __init__(self, message: str, code: int = codes.USAGE) -> None:
        super().__init__(message)
        self.code = code


def printable(text: str) -> str:
    """One line, with control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text.expandtabs(4))


def prefixed(text: str) -> bytes:
    return "".join(f"rankguard: {printable(line)}\n" for line in text.split("\n")).encode()


def signal_name(signum: int) -> str:
    try:
        return signal.Signals(signum).name
    except ValueError:
        return f"signal {signum}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.3g} min" if seconds < 7200 else f"{seconds / 3600:.3g} h"


def ranges(numbers: Iterable[int], most: int = 8) -> str:
    """Fold 0, 1, 2, 5 into "0-2,5"."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = ",".join(str(a) if a == b else f"{a}-{b}" for a, b in runs[:most])
    rest = sum(b - a + 1 for a, b in runs[most:])
    return f"{text} and {rest} more" if rest else text


def some(names: Sequence[str], most: int = 8) -> str:
    more = f", and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def ranks(numbers: Iterable[int]) -> str:
    numbers = list(numbers)
    return f"rank{'s' if len(numbers) != 1 else ''} {ranges(numbers)}"
