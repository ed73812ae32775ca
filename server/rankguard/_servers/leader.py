"""Rank 0's server: takes batches from the task's spools, in order, and sends back the results."""

from __future__ import annotations

import os
import select
import socket
import time

from rankguard._servers.rank import DONE, RAISED, Rank
from rankguard._wire import parcel
from rankguard._wire.board import BUSY, QUEUED
from rankguard._wire.spool import SpoolReader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from rankguard._wire.parcel import Label


class _Client:
    """One process of the task. It stays until it has hung up and its spool is empty."""

    def __init__(self, number: int, spool: int, sock: int) -> None:
        self.number = number
        self.spool = SpoolReader(spool)
        self.socket = socket.socket(fileno=sock)
        self.socket.settimeout(None)
        self.connected = True
        self.path: list[str] | None = None  # a change that no batch has carried to the ranks yet
        self.failed = 0  # its latest batch that raised
        self.skip_before = 0  # when another process's batch last came back from raising

    def send(self, data: bytes | memoryview) -> None:
        try:  # noqa: SIM105
            self.socket.sendall(data, socket.MSG_NOSIGNAL)
        except OSError:  # it has exited; its batches still run
            pass


class Leader:
    def __init__(self, rank: Rank) -> None:
        assert rank.attachment.channel
        self._rank = rank
        self._channel = rank.attachment.channel
        self._clients: dict[int, _Client] = {}
        self._poller = select.poll()
        self._poller.register(self._channel.socket, select.POLLIN)
        self._draining = self._may_stop = False

    def serve(self) -> None:
        """Return once the task has exited and all that it queued has run."""
        board = self._rank.attachment.board
        self._obey_the_rest()
        self._listen(0)
        while True:
            if client := self._next():
                board[BUSY] = 1
                board[QUEUED] -= 1
                self._serve(client)
                board[BUSY] = 0
                self._listen(0)
            elif self._draining:
                return
            else:
                self._listen(None)

    def await_stop(self) -> None:
        while not self._may_stop:
            self._obey(self._channel.receive())

    def _listen(self, timeout: int | None) -> None:
        for fd, _ in self._poller.poll(timeout):
            if client := self._clients.get(fd):
                try:
                    client.connected = bool(client.socket.recv(4096))
                except OSError:
                    client.connected = False
                if not client.connected:
                    self._poller.unregister(fd)
            else:
                self._obey(self._channel.receive())
                self._obey_the_rest()

    def _obey_the_rest(self) -> None:
        while self._channel.has_message():
            self._obey(self._channel.receive())

    def _obey(self, order: list[Any]) -> None:
        match order:
            case ["client", number]:
                spool, sock = self._channel.fds.pop(0), self._channel.fds.pop(0)
                self._clients[sock] = _Client(number, spool, sock)
                self._poller.register(sock, select.POLLIN)
            case ["drain"]:
                self._draining = True
            case ["stop"]:
                self._may_stop = True

    def _next(self) -> _Client | None:
        """The client whose next batch was submitted first."""
        first = None
        for client in list(self._clients.values()):
            if head := client.spool.peek():
                if first is None or head[0] < first.spool.peek()[0]:
                    first = client
            elif not client.connected:
                del self._clients[client.socket.fileno()]
                client.spool.close()
                client.socket.close()
        return first

    def _serve(self, client: _Client) -> None:
        submitted, number, known_failure, path, label = client.spool.peek()
        client.path = path or client.path
        if known_failure < client.failed or submitted < client.skip_before:
            client.spool.finish()
            client.send(parcel.frame((number, {})))
            return
        batch = f"{client.number}.{number}"
        path, client.path = client.path, None
        self._rank.tree.send_down("run", batch, path, label)
        outcome, mine = self._rank.call(batch, path, label, client.spool.read_into)
        client.spool.finish()
        client.spool.peek()  # while the other ranks are still busy
        outcome, labels = self._rank.gather(outcome, mine)
        if outcome == DONE:
            client.send(parcel.frame((number, labels)))
            if list in map(type, labels.values()):
                self._collect(client, labels)
            return
        self._rank.attachment.tell("drained", batch)
        if outcome == RAISED:
            client.failed = number
            for other in self._clients.values():
                if other is not client:
                    other.skip_before = time.monotonic_ns()

    def _collect(self, client: _Client, labels: dict[int, Label]) -> None:
        """Pass on the parts of large results, in rank order."""
        large = sorted((rank, label) for rank, label in labels.items() if isinstance(label, list))
        self._rank.tree.send_down("collect")
        (room,) = parcel.allocate([min(parcel.PIECE, max(max(sizes) for _, sizes in large))])
        for piece in parcel.pieces(self._rank.result):
            client.send(piece)
            self._rank.advance()
        self._rank.result = []
        for rank, sizes in large:
            for size in sizes if rank else ():
                for start in range(0, size, parcel.PIECE):
                    piece = room[: size - start]
                    self._rank.comm.Recv(piece, rank)
                    client.send(piece)
                    self._rank.advance()

    def abandon(self) -> None:
        """In a child that a batch forked: a spool must not outlive its batches."""
        for client in self._clients.values():
            client.spool.close()
            os.close(client.socket.detach())
        self._clients = {}
