"""When a job counts as stalled."""

from collections import deque
from math import inf

from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.attempt.sources import Sources

# The learnt rule: once progress has been seen STEADY times, a stall is a silence of GAPS times the
# longest gap so far, and of SHORTEST seconds at least. Until then, a restart has GAPS times as long
# as an earlier attempt took to become steady.
STEADY, GAPS, SHORTEST = 5, 10, 300.0
SOONEST_LOOK = 0.2  # reports that are closer than this are of one moment


def sampling_interval(timeout: float) -> float:
    """How often supervisors look for progress. A stall is seen at most two intervals late."""
    return min(max(timeout / 25, 0.1), 5)


class StallWatch:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._since = inf  # when the clock was last restarted; infinite after a warning
        self._advanced: set[str] = set()  # by source
        self._moments, self._moment, self._longest_gap = 0, -inf, 0.0
        self._latest_moments = deque([-inf], maxlen=STEADY)
        self._phase_timeouts: dict[int, float] = {}
        self._phase_timeout: float | None = None
        self.sources = Sources(settings)
        self.shortest_phase_timeout: float = inf
        self.busy = False
        self.diagnosed_by = inf  # set once a stall is to end the job
        self.finding = ""  # the latest stall, in words
        self.saving = False  # a signal or a notice has come
        self.start_took = inf  # until progress was steady: in this attempt, or else in the last
        self._started_at: float | None = None

    @property
    def ends_job(self) -> bool:
        """Only if the user asked for it. Otherwise the learnt rule gives a warning."""
        is_asked = self._given < inf or self._settings.learns_stall
        return is_asked and self._settings.stall_action == "abort"

    @property
    def timeout(self) -> float:
        timeout = self._given if self._given < inf else self._learnt
        return max(timeout, self._settings.checkpoint_timeout) if self.saving else timeout

    @property
    def deadline(self) -> float:
        if not self.busy or self.diagnosed_by < inf:
            return inf
        # Progress made just before the timeout is heard of up to one interval later.
        return self._since + self.timeout + sampling_interval(self.timeout)

    @property
    def was_steady_at(self) -> float:
        """The latest time from which progress went on steadily. A dying job's last words do not."""
        return self._latest_moments[0]

    @property
    def flag(self) -> str:
        """The one that sets the timeout which is in force."""
        return "--stall-start-timeout" if self._start_timeout else "--stall-timeout"

    @property
    def _start_timeout(self) -> float | None:
        has_started = any(map(self.sources.ends_the_start, self._advanced))
        return None if has_started else self._settings.stall_start_timeout

    @property
    def _given(self) -> float:
        return self._phase_timeout or self._start_timeout or self._settings.stall_timeout

    @property
    def _learnt(self) -> float:
        if self._moments >= STEADY:
            return max(GAPS * self._longest_gap, SHORTEST)
        return inf if self._started_at is None else max(GAPS * self.start_took, SHORTEST)

    def start(self, now: float) -> None:
        self._since = self._started_at = now

    def restart(self, now: float) -> None:
        self._since = now

    def advance(self, now: float, source: str) -> None:
        self._advanced.add(source)
        if now >= self._moment + SOONEST_LOOK / 2:
            if self._moment > -inf:
                self._longest_gap = max(self._longest_gap, now - self._moment)
            self._moments, self._moment = self._moments + 1, now
            self._latest_moments.append(now)
        if self._moments >= STEADY and self._started_at is not None:
            took, self._started_at = now - self._started_at, None
            self.start_took = took if self.start_took == inf else max(took, self.start_took)

    def rest(self) -> None:
        """A time with no batch to run is no gap."""
        self._moment = -inf

    def change_source(self, now: float) -> None:
        """The new one has yet to show that it is steady."""
        self._since, self._moments = now, 0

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
