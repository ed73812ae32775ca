"""When a job counts as stalled."""

from math import inf

from rankguard_launcher.model.settings import Settings


def sampling_interval(timeout: float) -> float:
    """How often supervisors look for progress. A stall is seen at most two intervals late."""
    return min(max(timeout / 25, 0.1), 5) if timeout < inf else inf


class StallWatch:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._since = inf  # when progress was last heard of; infinite after a warning
        self._has_advanced = False
        self._phase_timeouts: dict[int, float] = {}
        self._phase_timeout: float | None = None
        self.shortest_phase_timeout: float = inf
        self.busy = False
        self.diagnosed_by = inf  # set once a stall is to end the job
        self.saving = False  # a signal or a notice has come

    @property
    def timeout(self) -> float:
        settings = self._settings
        usual = None if self._has_advanced else settings.stall_start_timeout
        timeout = self._phase_timeout or usual or settings.stall_timeout
        return max(timeout, settings.checkpoint_timeout) if self.saving else timeout

    @property
    def deadline(self) -> float:
        if not self.busy or self.diagnosed_by < inf:
            return inf
        # Progress made just before the timeout is heard of up to one interval later.
        return self._since + self.timeout + sampling_interval(self.timeout)

    def restart(self, now: float, advanced: bool = False) -> None:
        self._since = now
        self._has_advanced |= advanced

    def silence(self) -> None:
        self._since = inf

    def set_phase_timeout(self, rank: int, timeout: float | None) -> None:
        """The longest that any rank asks for holds, since the others may be waiting for it."""
        if self._phase_timeouts.get(rank) == timeout:
            return
        if timeout is not None and rank not in self._phase_timeouts:
            self._phase_timeouts[rank] = timeout
            self._phase_timeout = max(timeout, self._phase_timeout or 0)
            return
        del self._phase_timeouts[rank]
        self._phase_timeout = max(self._phase_timeouts.values(), default=None)
        self.set_phase_timeout(rank, timeout)
