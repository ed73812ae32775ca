"""The processes of this rank that are in a process group of PyTorch's, and what they tell us.

_hook/_rankguard_collectives.py is the other side.
"""

from collections.abc import Callable
from typing import Any

from rankguard_launcher.model import protocol as p
from rankguard_launcher.system import procfs
from rankguard_launcher.system.link import Link
from rankguard_launcher.system.loop import Loop

COUNT, PACE, ALL = "c", "p", "a"
_LARGEST_ANSWER = 1 << 28


class Member:
    def __init__(self, link: Link, pid: int) -> None:
        self.link, self.pid, self.process = link, pid, procfs.find(pid)
        self.rank: int | None = None  # by PyTorch's count
        self.counts: dict[str, int] = {}  # by group
        self.status: object = None  # what the flight recorders said when the counts stood still
        self.peer: int | None = None  # the one that it was last seen to send to or receive from
        self.has_left = False  # in order, so that its counts are final
        self.dumps: dict[str, list[str]] = {}  # by question
        self.took = 0.0  # the seconds that the last of those cost it
        self.unanswered: set[str] = set()

    def ask(self, question: str) -> None:
        if not self.link.closed and question not in self.unanswered:
            self.unanswered.add(question)
            self.link.write(question.encode())

    def family(self) -> list[procfs.Process]:
        process = self.process and self.process.refreshed()
        return procfs.with_descendants([process]) if process and process.state != "Z" else []

    def is_stopped(self) -> bool:
        process = self.process and self.process.refreshed()
        return bool(process and process.state == "T")

    def owes(self, question: str) -> bool:
        return question in self.unanswered and not self.link.closed


class Collectives:
    def __init__(self, loop: Loop, send: Callable[[p.Message], object]) -> None:
        self.members: list[Member] = []  # those that run; or, if none does, the last to leave
        self.total = 0
        self.trouble = ""
        self.on_count: Callable[[], object] = lambda: None
        self._loop, self._send, self._is_grouped = loop, send, False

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
        if not self.trouble:
            counts, status = answer["counts"], answer.get("status")
            self.total += sum(max(n - member.counts.get(name, 0), 0) for name, n in counts.items())
            self.total += None not in (status, member.status) and status != member.status
            member.rank, member.counts, member.status = answer["rank"], counts, status
            member.has_left, member.took = not question, answer.get("took", member.took)
            if "dumps" in answer:
                member.dumps[question], member.peer = answer["dumps"], answer.get("peer")

    def _report(self) -> None:
        is_read = any(member.counts and not member.link.closed for member in self.members)
        if self._is_grouped != (is_read and not self.trouble):
            self._is_grouped = not self._is_grouped
            self._send(p.Grouped(self._is_grouped))
