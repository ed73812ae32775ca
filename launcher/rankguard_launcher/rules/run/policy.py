"""Whether an attempt that has ended is followed by another, and how soon."""

from rankguard_launcher.model import text
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.settings import OFF, Settings
from rankguard_launcher.rules.attempt.attempt import Attempt

_LONGEST_DELAY = 600.0  # an attempt that has made progress for this long ends the doubling too


class Policy:
    def __init__(self, settings: Settings) -> None:
        self.delay = 0.0
        self.failed_starts = 0
        self.restarted_at: list[float] = []  # the job's age at each restart that counts
        self._settings = settings
        self._has_progressed = self._went_by_saves = False

    def restarts_used(self, age: float) -> int:
        return sum(at > age - self._settings.restart_window for at in self.restarted_at)

    def has_more(self, age: float) -> bool:
        return self.restarts_used(age) < self._settings.max_restarts

    def count_restart(self, age: float) -> None:
        self.restarted_at = [*self.restarted_at, age][-self._settings.max_restarts :]

    def exhaustion(self) -> str:
        most, window = self._settings.max_restarts, self._settings.restart_window
        within = f" within {text.duration(window)}" if window < OFF else ""
        return f"the restarts have run out (--max-restarts allows {most}{within})"

    def may_help(self, attempt: Attempt) -> bool:
        is_final = attempt.findings.has(v.SETUP_FAILED) or attempt.findings.left
        return attempt.verdict().status == "FAILED" and not is_final

    def judge(self, attempt: Attempt) -> None:
        """Once for each attempt that has failed."""
        span, shortest = attempt.progress_span.span, self._settings.restart_delay
        self._has_progressed = bool(span)
        if not self._settings.checkpoint_dir:
            self.judge_start(None)
        is_recovered = span and span[1] - span[0] >= _LONGEST_DELAY
        self.delay = max(shortest, 0 if is_recovered else min(2 * self.delay, _LONGEST_DELAY))

    def judge_start(self, has_saved: bool | None) -> None:
        """`has_saved` is None if we cannot tell, and then any progress will do."""
        got_somewhere = self._has_progressed if has_saved is None else has_saved
        self._went_by_saves = has_saved is not None
        self.failed_starts = 0 if got_somewhere else self.failed_starts + 1

    def objection(self, attempt: Attempt) -> str:
        code, settings = attempt.verdict().code, self._settings
        if any(first <= code <= last for first, last in settings.no_restart_on or ()):
            return f"exit code {code} is in --no-restart-on"
        if 0 < settings.max_failed_starts <= (count := self.failed_starts):
            attempts = f"{count} attempts in a row" if count > 1 else "the attempt"
            what = (
                f"new checkpoint in {settings.checkpoint_dir}"
                if self._went_by_saves
                else "progress"
            )
            return f"{attempts} made no {what} (--max-failed-starts)"
        return ""
