"""The health probe of one host."""

from collections.abc import Callable, Mapping

from rankguard_launcher.model import codes, text
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import Failed
from rankguard_launcher.model.settings import HOOK_VARIABLE, OFF, Settings
from rankguard_launcher.system import short_command
from rankguard_launcher.system.runtime import Runtime


class Probe:
    def __init__(
        self,
        runtime: Runtime,
        settings: Settings,
        environ: Mapping[str, str],
        report: Callable[[Failed], object],
    ) -> None:
        self._stopped = False
        self._runtime, self._settings = runtime, settings
        self._environ = {**environ, HOOK_VARIABLE: "probe"}
        self._report = report
        self._failures = 0
        period = settings.probe_start_period
        self._counts_from = runtime.loop.now + (period if period < OFF else 0)
        self._run()

    def stop(self) -> None:
        self._stopped = True
        self._kill()

    def _run(self) -> None:
        if not self._stopped:
            self._started = self._runtime.loop.now
            argv = ["/bin/sh", "-c", self._settings.probe or ""]
            interval = self._settings.probe_interval
            self._kill = short_command.start(
                self._runtime, argv, self._environ, interval, self._answered
            )

    def _answered(self, answer: short_command.Answer) -> None:
        status, output = answer
        loop, interval = self._runtime.loop, self._settings.probe_interval
        if status == 0:
            self._failures, self._counts_from = 0, 0
        elif self._started >= self._counts_from:
            self._failures += 1
        if self._stopped or self._failures < self._settings.probe_retries:
            loop.later(self._started + interval - loop.now, self._run)
            return
        how = outcome(status, interval)
        streak = f" ({self._failures} failures in a row)" if self._failures > 1 else ""
        hint = "Check that host, or keep the next job off it."
        self._report(Failed(v.PROBE_FAILED, codes.LOST, f"the probe {how}{streak}", output, hint))


def outcome(status: int | None, interval: float) -> str:
    if status is None:
        return f"gave no answer within {text.duration(interval)}"
    return f"exited with {status}" if status > 0 else f"got {text.signal_name(-status)}"
