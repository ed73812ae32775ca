"""Rank 0's server: takes batches from the task's spools, in order, and sends back the results."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import time

from rankguard._servers.rank import DONE, INTERRUPTED, RAISED, Rank
from rankguard._wire import memfd, parcel, shared
from rankguard._wire.board import BUSY, QUEUED
from rankguard._wire.spool import SpoolReader

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from rankguard._wire.parcel import Label


class _Client:
    """One process of the task. It stays until it has hung up and its spool is empty."""

    def __init__(self, number: int, terms: dict[str, bool], fds: list[int]) -> None:
        """A client of the first release has no terms, and no socket for files."""
        self.number, self.terms = number, terms
        spool, sock = fds.pop(0), fds.pop(0)
        self.files = socket.socket(fileno=fds.pop(0) if terms else os.dup(sock))
        self.files.settimeout(None)
        sequel = socket.socket(fileno=fds.pop(0) if terms.get("has_sequel") else os.dup(sock))
        sequel.settimeout(None)
        self.spool = SpoolReader(spool, sequel)
        self.socket = socket.socket(fileno=sock)
        self.socket.settimeout(None)
        self.connected = True
        self.path: list[str] | None = None  # a change that no batch has carried to the ranks yet
        self.interrupted = 0  # its batches up to this one are dropped
        self.failed = 0  # its latest batch that raised
        self.skip_before = 0  # when another process's batch last came back from raising

    def send(self, data: bytes | memoryview) -> None:
        try:  # noqa: SIM105
            self.socket.sendall(data, socket.MSG_NOSIGNAL)
        except OSError:  # it has exited; its batches still run
            pass

    def take_file(self, number: int) -> int:
        """An earlier one is of a batch that was skipped, or whose `submit` was cut short."""
        while True:
            data, (fd,), _, _ = socket.recv_fds(self.files, parcel.LENGTH.size, 1)
            if data == parcel.LENGTH.pack(number):
                os.set_inheritable(fd, False)
                return fd
            os.close(fd)

    def close(self) -> None:
        self.spool.close()
        self.socket.close()
        self.files.close()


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
            case ["client", number, terms]:
                client = _Client(number, terms, self._channel.fds)
                self._clients[client.socket.fileno()] = client
                self._poller.register(client.socket, select.POLLIN)
            case ["interrupt", number, batch]:
                for client in self._clients.values():
                    if client.number == number:
                        client.interrupted = batch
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
                client.close()
        return first

    def _serve(self, client: _Client) -> None:
        submitted, number, known_failure, path, label, *more = client.spool.peek()
        extras, is_in_file = more or ({}, False)
        file = client.take_file(number) if is_in_file else None
        client.path = path or client.path
        try:
            is_behind_failure = known_failure < client.failed or submitted < client.skip_before
            if is_behind_failure or number <= client.interrupted:
                client.spool.finish()
                client.send(parcel.frame((number, {})))
                return
            if extras or isinstance(label, list):
                file = self._lay_out(client, label, extras, file)
            client.spool.finish()
            path, client.path, self._rank.meanwhile = client.path, None, client.spool.peek
            outcome, labels = self._rank.run((client.number, number), path, label, extras)
            if outcome != DONE:
                self._settle(client, number, outcome, labels)
            elif set(map(type, labels.values())) == {bytes}:
                client.send(parcel.frame((number, labels)))
            else:
                self._collect(client, number, labels)
        finally:
            if file is not None:
                os.close(file)

    def _lay_out(
        self, client: _Client, label: Label, extras: dict[str, Any], file: int | None
    ) -> int | None:
        """Returns the file with the batch's large parcels, and tells `extras` where they are."""
        items, large, end = extras.get("items", {}), [], 0
        for rank, sizes in [(None, label), *items.items()]:
            if rank is not None:
                items[rank] = sizes, end
            if isinstance(sizes, list):
                large.append((end, sizes))
                end += shared.span(sizes)
        if large and file is None and end > memfd.largest():
            extras["file"] = shared.NO_FILE
            for start, sizes in large:
                self._rank.unshared[start] = parcel.allocate(sizes)
                self._fill(client, self._rank.unshared[start])
        elif large and file is None:
            file = shared.create(end)
            for start, sizes in large:
                self._fill(client, shared.parts(file, start, sizes, to_fill=True))
        if file is not None:
            extras["file"] = shared.handle(file)
        return file

    def _fill(self, client: _Client, parts: list[memoryview]) -> None:
        for piece in parcel.pieces(parts):
            client.spool.read_into(piece)
            self._rank.advance()

    def _settle(self, client: _Client, number: int, outcome: int, labels: dict[int, Any]) -> None:
        """Every rank has come back from a batch that failed."""
        halts = sorted(each["halt"] for each in labels.values() if isinstance(each, dict))
        if not halts or b"" in labels.values():
            self._rank.attachment.tell("drained", f"{client.number}.{number}")
        if client.terms:
            client.send(parcel.frame((number, halts and halts[0])))
        if outcome in (RAISED, INTERRUPTED):
            client.failed = number
        for other in self._clients.values() if outcome == RAISED else ():
            if other is not client:
                other.skip_before = time.monotonic_ns()

    def _collect(self, client: _Client, number: int, labels: dict[int, Any]) -> None:
        """Pass on large results, in rank order: a file if the client can have it, or its parts."""
        files = {}
        for rank, label in labels.items():
            if isinstance(label, tuple):
                labels[rank] = label[0]
                with contextlib.suppress(OSError):
                    if client.terms.get("takes_files"):
                        files[rank], labels[rank] = shared.borrow(*label[1]), label
        streamed = {rank for rank, label in labels.items() if isinstance(label, list)}
        self._rank.tree.send_down("collect", streamed)
        client.send(parcel.frame((number, labels)))
        for rank in sorted(streamed | files.keys()):
            if rank in streamed:
                self._stream(client, rank, labels[rank])
                continue
            with contextlib.suppress(OSError):
                socket.send_fds(client.files, [b"!"], [files[rank]])
            os.close(files[rank])
        self._rank.drop_result()

    def _stream(self, client: _Client, rank: int, sizes: list[int]) -> None:
        pieces = parcel.pieces(self._rank.result)
        if rank:
            (room,) = parcel.allocate([min(parcel.PIECE, max(sizes))])
            pieces = (room[: size - at] for size in sizes for at in range(0, size, parcel.PIECE))
        for piece in pieces:
            if rank:
                self._rank.comm.Recv(piece, rank)
            client.send(piece)
            self._rank.advance()

    def abandon(self) -> None:
        """In a child that a batch forked: a spool must not outlive its batches."""
        for client in self._clients.values():
            client.close()
        self._clients = {}
