"""A process that is in a process group of PyTorch's."""

from math import inf
from typing import Any

from rankguard_launcher.system import procfs
from rankguard_launcher.system.link import Link

COUNT, PACE, WAITS, ALL = "c", "p", "w", "a"


class Member:
    def __init__(self, link: Link, pid: int) -> None:
        self.link, self.pid, self.process = link, pid, procfs.find(pid)
        self.rank: int | None = None  # by PyTorch's count
        self.counts: dict[str, int] = {}  # by group
        self.status: object = None  # what the flight recorders said when the counts stood still
        self.sent = 0  # its sends and receives
        self.due_at = inf  # when a collective that it is in times out, by the wall clock
        self.messages: list[Any] = []  # those that it was last seen to wait for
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

    def main_thread_writes(self) -> int:
        io = procfs.read(self.pid, f"task/{self.pid}/io")
        return int(io.partition("syscw:")[2].partition("\n")[0] or 0)

    def owes(self, *questions: str) -> bool:
        return not (self.unanswered.isdisjoint(questions) or self.link.closed)
