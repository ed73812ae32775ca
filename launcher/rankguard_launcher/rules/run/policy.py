"""Whether an attempt that has ended is followed by another, and how soon."""

from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.attempt.attempt import Attempt

_LONGEST_DELAY = 600.0  # an attempt that has made progress for this long ends the doubling too


class Policy:
    def __init__(self, settings: Settings) -> None:
        self.delay = 0.0
        self._settings = settings
        self._failed_starts = 0

    def may_help(self, attempt: Attempt) -> bool:
        is_final = attempt.findings.has(v.SETUP_FAILED) or attempt.findings.left
        return attempt.verdict().status == "FAILED" and not is_final

    def judge(self, attempt: Attempt) -> None:
        """Once for each attempt that has failed."""
        span, shortest = attempt.progress_span.span, self._settings.restart_delay
        self._failed_starts = 0 if span else self._failed_starts + 1
        is_recovered = span and span[1] - span[0] >= _LONGEST_DELAY
        self.delay = max(shortest, 0 if is_recovered else min(2 * self.delay, _LONGEST_DELAY))

    def objection(self, attempt: Attempt) -> str:
        code, settings = attempt.verdict().code, self._settings
        if any(first <= code <= last for first, last in settings.no_restart_on or ()):
            return f"exit code {code} is in --no-restart-on"
        if 0 < settings.max_failed_starts <= (count := self._failed_starts):
            attempts = f"{count} attempts in a row" if count > 1 else "the attempt"
            return f"{attempts} made no progress (--max-failed-starts)"
        return ""
