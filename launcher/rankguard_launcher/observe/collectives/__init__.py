"""The processes of this rank that are in a process group of PyTorch's, and what they tell us.

_hook/_rankguard_collectives.py is the other side.

NCCL aborts a process whose collective has timed out, and nobody can ask that process afterwards.
So while a rank makes no progress, we note from its flight recorder when its open collective is due.
An abort after that time is a timeout, whatever the rank printed.

We never ask NCCL's own status service, because that has crashed jobs.
"""

import time
from collections.abc import Callable
from math import inf
from typing import Any

from rankguard_launcher.drivers.agent.plugin import Facts, RankPlugin
from rankguard_launcher.drivers.agent.processes import Processes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.observe.collectives.members import COUNT, Member
from rankguard_launcher.system.link import Link

_LARGEST_ANSWER = 1 << 28


class Collectives(RankPlugin):
    def __init__(self, rank: Processes) -> None:
        super().__init__(rank)
        self.members: list[Member] = []  # those that run; or, if none does, the last to leave
        self.total = 0
        self.trouble = ""
        self.on_count: Callable[[], object] = lambda: None
        self._loop, self._send, self._is_grouped = rank.loop, rank.send, False
        self._arrivals: Any = None
        rank.callers.takers["collectives"] = self.attach

    async def facts(self, purpose: str, deadline: float) -> Facts:
        if purpose != p.PACE:
            return {"torch_trouble": self.trouble} if purpose == p.STATUS else {}
        from rankguard_launcher.observe.collectives.arrivals import Arrivals

        self._arrivals = self._arrivals or Arrivals(self.rank)
        return dict(await self._arrivals.read(self.members, deadline))

    def exited(self) -> None:
        """NCCL aborts a process whose collective has timed out, so nobody can ask it then."""
        if child := self.rank.children.get("rank"):
            child.is_overdue = any(member.due_at <= time.time() for member in self.members)

    def attach(self, link: Link, pid: int) -> None:
        member = Member(link, pid)
        self.members = [*(m for m in self.members if not m.link.closed), member]
        link.limit = _LARGEST_ANSWER
        link.on_message, link.on_close = lambda answer: self._hear(member, answer), self._report
        member.ask(COUNT)

    def count(self) -> None:
        for member in self.members:
            member.ask(COUNT)

    def _hear(self, member: Member, answer: dict[str, Any]) -> None:
        self.trouble = "its answer could not be read"
        with self._loop.only_watching():
            self._read(member, answer)
        self._report()
        self.on_count()

    def _read(self, member: Member, answer: dict[str, Any]) -> None:
        question = answer.get("to", "")
        member.unanswered.discard(question)
        self.trouble = answer.get("trouble", "")[:200]
        if self.trouble:
            self._send(p.AdapterFailed("torch", f"its collectives cannot be read: {self.trouble}"))
        else:
            counts, sent = answer["counts"], answer.get("sent", 0)
            status = (answer["open"], answer.get("status")) if "open" in answer else None
            more = sum(max(n - member.counts.get(name, 0), 0) for name, n in counts.items())
            has_moved = None not in (status, member.status) and status != member.status
            self.total += more or sent - member.sent or has_moved
            if status not in (None, member.status):
                self._note_open(member, answer["open"], answer["moved_at"])
            elif more:
                member.due_at = inf
            member.rank, member.counts, member.status = answer["rank"], counts, status
            member.has_left, member.took = not question, answer.get("took", member.took)
            member.sent = sent
            if "dumps" in answer:
                member.dumps[question] = answer["dumps"]
                member.messages = answer.get("messages", [])

    def _note_open(self, member: Member, dumps: list[str], moved_at: float) -> None:
        """One that had timed out before the rank last went on is one that the program handled."""
        from rankguard_launcher.observe.collectives import flight

        times = (entry.due_at for entry in flight.read(dumps)[1] if not entry.is_over)
        member.due_at = min((at for at in times if at > moved_at), default=inf)

    def _report(self) -> None:
        is_read = any(member.counts and not member.link.closed for member in self.members)
        if self._is_grouped != (is_read and not self.trouble):
            self._is_grouped = not self._is_grouped
            self._send(p.ProcessGroup(self._is_grouped))
