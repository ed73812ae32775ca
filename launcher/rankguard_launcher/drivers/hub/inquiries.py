"""What the hub finds out by surveys: for a subcommand, or about a hang."""

from collections.abc import Callable
from functools import partial
from typing import Any

from rankguard_launcher.drivers.hub.links import Links
from rankguard_launcher.drivers.hub.survey import Surveys, stacks_text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.rules.attempt.attempt import Attempt
from rankguard_launcher.rules.hang.stacks import Facts
from rankguard_launcher.sinks.record import Record
from rankguard_launcher.system.loop import Loop

_OCCASIONS = {
    p.STALLED: "a stall",
    p.WARNING: "a warning of a stall",
    p.TIMEOUT: "a timeout",
    p.BEFORE_TERM: "SIGTERM",
}


class Inquiries:
    """Of one attempt."""

    def __init__(self, loop: Loop, attempt: Attempt, links: Links, record: Record) -> None:
        self._loop, self._attempt, self._links, self._record = loop, attempt, links, record
        self._surveys = Surveys(loop, self._ask_all)
        self.hear = self._surveys.hear
        self._has_had_term = False

    def view(self, query: p.Query, done: Callable[[dict[str, Any]], object]) -> None:
        purpose = p.NATIVE if query.native else p.STACKS if query.stacks else p.STATUS
        if self._loop.paused:
            done(self._view({}))
        else:
            self.survey(purpose, lambda facts: done(self._view(facts)))

    def keep_stacks_before_term(self) -> None:
        """At the first TERM. A later one finds the ranks saving."""
        if not self._has_had_term:
            self._has_had_term = True
            self.survey(p.BEFORE_TERM, partial(self._keep, p.BEFORE_TERM))

    def diagnose(self, purpose: str, done: Callable[[p.Diagnosed], object]) -> None:
        def conclude(facts: Facts) -> None:
            from rankguard_launcher.rules.hang import blame

            self._keep(purpose, facts)
            for rank, known in facts.items():
                for inner in known.get("inner", ()):
                    inner["host"] = self._attempt.roster.host(rank)
            found = blame.diagnose(facts)
            if found.waits:
                self._record.note_waits(list(found.waits), list(found.cycle))
            done(found.replace(purpose=purpose))

        self.survey(purpose, conclude)

    def survey(self, purpose: str, done: Callable[[Facts], object]) -> None:
        self._surveys.start(purpose, len(self._links.by_rank), done)

    def _ask_all(self, survey: p.Survey) -> None:
        self._links.send(p.HUB, survey)
        self._links.flush()

    def _keep(self, purpose: str, facts: Facts) -> None:
        if text := stacks_text(facts, every_rank=True):
            self._record.keep_stacks(_OCCASIONS[purpose], text)
        if any(known.get("has_dump") for known in facts.values()):
            self._record.note_flight_recorder()

    def _view(self, facts: Facts) -> dict[str, Any]:
        attempt, source, ranks = self._attempt, self._attempt.stall.sources.current, []
        for rank, member in sorted(attempt.roster.members.items()):
            known = dict(facts.get(rank, {}))
            count, quiet_for = known.pop("progress", {}).get(source, (None, None))
            if count is not None:
                known["count"] = count
                if source != p.HEARTBEATS:  # whose time is known exactly, as a batch's is
                    known["quiet_for"] = min(known["quiet_for"], quiet_for)
            ranks.append({"rank": rank, "host": member.host, "answered": rank in facts} | known)
        return {
            "stage": "suspended" if self._loop.paused else type(attempt.stage).__name__.lower(),
            "progress": source,
            "ranks": ranks,
        }
