"""The hub's side of --trace-mpi: each rank's time in MPI, and the ranks that are slow."""

from functools import partial
from typing import Any

from rankguard_launcher.drivers.hub.plugin import HubPlugin, Json
from rankguard_launcher.model import protocol as p
from rankguard_launcher.rules.hang.mpi_pace import MpiPace, Sample
from rankguard_launcher.rules.hang.stacks import Facts

_MOST_RANKS, _PAUSE, _RANKS_PER_SECOND = 4096, 2.0, 256


class MpiTimes(HubPlugin):
    def attempt_begins(self) -> None:
        self._slow: list[dict[str, Any]] = []
        self._shares: list[float | None] = []
        self.hub.loop.start(self._keep_looking())

    def hear(self, rank: int, event: p.Message) -> None:
        if isinstance(event, p.TimeInMpi):
            self._shares = self._shares or [None] * (self.hub.run.attempt.roster.size or 0)
            self._shares[rank] = event.share
            self.hub.record.fields["time_in_mpi"] = self._shares

    def status(self) -> Json:
        return {"slow_ranks": self._slow} if getattr(self, "_slow", None) else {}

    async def _keep_looking(self) -> None:
        attempt, pace, pause = self.hub.run.attempt, MpiPace(), _PAUSE
        while not await self.hub.loop.until(
            lambda: attempt.work_is_over or attempt.stop.signum, pause
        ):
            size = attempt.roster.size or 0
            pause = max(_PAUSE, size / _RANKS_PER_SECOND)
            if 1 < size <= _MOST_RANKS and attempt.roster.all_ready:
                self.hub.inquiries.survey(p.MPI_PACE, partial(self._conclude, pace, size))

    def _conclude(self, pace: MpiPace, size: int, facts: Facts) -> None:
        samples = {rank: Sample(*one["sample"]) for rank, one in facts.items() if "sample" in one}
        if len(samples) == size:
            host, slow = self.hub.run.attempt.roster.host, sorted(pace.look(samples).items())
            self._slow = [{"rank": r, "host": host(r), "ratio": ratio} for r, ratio in slow]
            self.hub.record.note_slow_ranks(self._slow)
