"""When a host has failed its probe: while a job runs there, or before it is given ranks."""

from rankguard_launcher.model import codes, text
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import Failed
from rankguard_launcher.model.settings import OFF, Settings


class Probe:
    def __init__(self, settings: Settings, now: float) -> None:
        self._settings, self._failures = settings, 0
        period = settings.probe_start_period
        self._counts_from = now + (period if period < OFF else 0)

    def judge(self, started: float, status: int | None, output: str) -> Failed | None:
        """Of one run of the probe. Its status is None if it gave no answer in time."""
        if status == 0:
            self._failures, self._counts_from = 0, 0
        elif started >= self._counts_from:
            self._failures += 1
        if self._failures < self._settings.probe_retries:
            return None
        if status is None:
            how = f"gave no answer within {text.duration(self._settings.probe_interval)}"
        else:
            how = f"exited with {status}" if status > 0 else f"got {text.signal_name(-status)}"
        streak = f" ({self._failures} failures in a row)" if self._failures > 1 else ""
        hint = "Check that host, or keep the next job off it."
        return Failed(v.PROBE_FAILED, codes.LOST, f"the probe {how}{streak}", output, hint)
