"""Matching a user's regular expression, which may take for ever over an ordinary line."""

import re
import signal

_LONGEST_MATCH = 0.5  # seconds of processor time, for all the lines of one call


class TooSlow(Exception):
    pass


def matching(pattern: re.Pattern[str], lines: list[str]) -> list[str]:
    """Only on the main thread. A match holds the GIL, so nothing but a signal can stop it."""

    def give_up(*_: object) -> None:
        if is_matching and not signal.getitimer(signal.ITIMER_VIRTUAL)[0]:
            raise TooSlow

    is_matching = False
    handler = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _LONGEST_MATCH)
    try:
        is_matching = True
        return list(filter(pattern.search, lines))
    finally:
        is_matching = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)
