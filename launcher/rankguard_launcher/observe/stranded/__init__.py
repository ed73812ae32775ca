"""A warning for ranks that wait in MPI for one that has gone on to MPI_Finalize.

Neither will ever exit, and with no stall timeout the job would sit there in silence. But a rank may
also wait in MPI_Finalize for hours while others work, so we look ever more rarely.
"""

from rankguard_launcher.drivers.hub.plugin import HubPlugin
from rankguard_launcher.model import protocol as p
from rankguard_launcher.rules.hang.stacks import Facts

_FIRST_PAUSE, _BETWEEN_LOOKS = 10.0, 4.0


class Stranded(HubPlugin):
    _is_watching = False

    def attempt_begins(self) -> None:
        self._is_watching = False

    def hear(self, rank: int, event: p.Message) -> None:
        roster = self.hub.run.attempt.roster
        has_begun = len(roster.uses_mpi) == roster.size  # or the barrier is MPI_Init's
        if isinstance(event, p.LongAtBarrier) and has_begun and not self._is_watching:
            self._is_watching = True
            self.hub.loop.start(self._watch())

    async def _watch(self) -> None:
        attempt, loop, pause = self.hub.run.attempt, self.hub.loop, _FIRST_PAUSE

        def is_moot() -> bool:
            return bool(attempt.work_is_over or attempt.stop.signum or attempt.findings.causes)

        while not is_moot():
            if found := await self._look():
                if await loop.until(is_moot, _BETWEEN_LOOKS):
                    return
                if found == await self._look() and not is_moot():
                    warning = f"the job seems to be stuck: {found.why}. The job goes on."
                    lines = warning, found.detail, found.hint
                    self.hub.runtime.say("\n".join(filter(None, lines)))
                    return
            await loop.until(is_moot, pause)
            pause *= 2

    async def _look(self) -> p.Diagnosed | None:
        """None unless every rank is in MPI, and some wait there while others finalize."""
        from rankguard_launcher.rules.hang import blame

        answers: list[Facts] = []
        self.hub.inquiries.survey(p.STRANDED, answers.append)
        await self.hub.loop.until(lambda: answers, 2 * p.SURVEY_TIME[p.STRANDED])
        facts = answers[0] if answers else {}
        with self.hub.loop.only_watching():
            graph = blame.graph_of(facts)
            is_whole = len(facts) == self.hub.run.attempt.roster.size and not graph.unseen
            is_anyone_at_work = graph.ranks - graph.waits.keys() - graph.left
            if is_whole and graph.left and graph.waits and not is_anyone_at_work:
                return blame.diagnose(facts)
        return None
