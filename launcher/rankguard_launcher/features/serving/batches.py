"""The supervisor's part in a job's batches: between the task, the built-in server and the hub."""

import sys
from collections.abc import Callable
from typing import Any

from rankguard._wire import board
from rankguard_launcher.drivers.agent.activity import Program
from rankguard_launcher.model import protocol as p
from rankguard_launcher.system import mainthread, procfs
from rankguard_launcher.system.link import Link
from rankguard_launcher.system.parent_link import Parent

_INTERRUPT_WAIT = 3.0  # for a rank to leave its batch's function


class Batches:
    def __init__(
        self, parent: Parent, has_own_server: bool, send: Callable[[p.Message], object]
    ) -> None:
        self._parent, self._loop, self.is_ready = parent, parent.loop, False
        self._program: Program | None = None
        self._guests: set[int] = set()  # clients that have attached to a held world
        self._has_own_server, self._send = has_own_server, send
        self._server: Link | None = None
        self._for_server: list[tuple[list[Any], list[int]]] = []
        self._proceeds = 0  # the server hears nothing else until it has had both
        self._clients: dict[int, Link] = {}
        self._count = 0
        self._lost: str | None = None

    def attach_server(self, link: Link, program: Program) -> None:
        self._server, self._program = link, program
        link.on_release = self._parent.keep("open", link.socket.fileno())  # a save may need it
        self._flush()

    def obey(self, order: p.Message) -> None:
        match order:
            case p.Proceed():
                self._proceed()
            case p.Drain():
                self._tell_server(["drain"], [])
            case p.FailBatch():
                self._fail(order)
            case p.Interrupt():
                self._interrupt(order)
            case p.InterruptIgnored(client, number, rank, host) if client in self._clients:
                self._clients[client].send(["stuck", number, rank, host])
            case p.LoseWorld(reason):
                self._lost = self._lost or reason
                for link in self._clients.values():
                    link.send(["lost", self._lost])

    def _proceed(self) -> None:
        self._for_server.insert(0, (["proceed"], []))
        self._proceeds += 1
        self._flush()

    def attach_client(
        self, link: Link, _: int, version: list[int], terms: dict[str, bool] | None = None
    ) -> None:
        self._count = number = self._count + 1
        if refusal := self._refusal(version):
            link.send([0, refusal])
            return
        fds, link.fds = link.fds, []
        self._send(p.Connected())
        self._tell_server(["client", number, terms or {}], fds)
        if terms and terms["is_guest"]:
            self._guests.add(number)
        self._clients[number] = link
        link.on_release = self._parent.keep("open", link.socket.fileno())  # a save may need it
        link.on_message = lambda message: self._hear_client(number, message)
        link.on_close = lambda: self._clients.pop(number)
        link.send([number, None])
        if self._lost:
            link.send(["lost", self._lost])

    def hear_server(self, message: Any) -> None:
        match message:
            case ["initialized"]:
                self._send(p.FinishedMpiInit())
            case ["ready"]:
                self.is_ready = True
                self._send(p.Ready())
            case ["failed", batch, traceback, skips]:
                self._send(p.BatchFailed(batch, traceback, skips))
            case ["drained", batch]:
                self._send(p.BatchDrained(batch))
            case ["idle"]:
                self._send(p.Idle())

    def stop(self) -> None:
        """In a stop helper's place, which would cost an interpreter and ZeroMQ."""
        self._tell_server(["stop"], [])
        self._send(p.Ended("helper", 0))

    def _fail(self, order: p.FailBatch) -> None:
        client, number = map(int, order.batch.split("."))
        if link := self._clients.get(client):
            link.send(["failed", number, order.rank, order.host, order.traceback, order.skips])
        if client in self._guests:  # a person may look hours later, or may have left
            self._send(p.BatchSeen(order.batch))

    def _interrupt(self, order: p.Interrupt) -> None:
        def check() -> None:
            is_latest = not server.closed and program.board[board.INTERRUPT] == code
            if is_latest and (number := board.interrupted(program.board)):
                self._send(p.InterruptIgnored(order.client, number))

        if not (self._server and self._program) or self._server.closed:
            return
        server, program = self._server, self._program
        program.board[board.INTERRUPT] = code = board.code(order.client, order.number)
        if self.is_ready and (process := procfs.find(program.pid)):
            mainthread.send(process, board.INTERRUPTING)
            self._loop.later(_INTERRUPT_WAIT, check)

    def _refusal(self, version: list[int]) -> str | None:
        if not self._has_own_server:
            return "this job runs another server (--leader or --server), which takes no batches"
        if tuple(version) != sys.version_info[:2]:
            return (
                f"the task runs Python {version[0]}.{version[1]}, but the ranks do not, and "
                f"functions cannot pass between versions: run the task with {sys.executable}"
            )
        return None

    def _tell_server(self, message: list[Any], fds: list[int]) -> None:
        self._for_server.append((message, fds))
        self._flush()

    def _flush(self) -> None:
        queue = self._for_server
        while self._server and queue and (self._proceeds == 2 or queue[0][0] == ["proceed"]):
            self._server.send(*queue.pop(0))

    def _hear_client(self, client: int, message: Any) -> None:
        match message:
            case ["seen", number]:
                self._send(p.BatchSeen(f"{client}.{number}"))
            case ["interrupt", number]:
                self._tell_server(["interrupt", client, number], [])
                self._send(p.Interrupt(client, number))
            case ["held", ticket]:
                self._send(p.WorldHeld(ticket))
            case ["unreadable", number, rank, traceback]:
                self._send(p.BatchFailed(f"{client}.{number}", traceback, False, rank))
                self._send(p.BatchDrained(f"{client}.{number}"))
