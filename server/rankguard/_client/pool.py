"""Hands items to whichever rank is free, for `map` and the executor.

The leader cannot, since it is a rank and may be busy. So the ranks call this process, within one
batch: a *shift*. It ends when it has no work left. A batch that is submitted meanwhile closes it to
new work, which keeps everything in order.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
from collections import deque
from concurrent.futures import Future
from typing import Any, NamedTuple

from rankguard._client.connection import Connection
from rankguard._errors import BatchError
from rankguard._wire import lines, net

_LINGER = 0.002  # for more work, before the ranks are let go
_WORTH_SENDING = 0.002  # seconds of work: quicker chunks go several at once


class Order:
    """One function, and whoever waits for its results."""

    def __init__(self, function: bytes, chunksize: int = 1) -> None:
        self.function, self.chunksize = function, chunksize
        self.chunks_at_once = 1

    def begin(self, first: int, items: list[Any]) -> bool:
        """False if these are no longer wanted, or are taken back for now."""
        raise NotImplementedError

    def deliver(self, first: int, results: list[Any], rank: int, host: str) -> None:
        raise NotImplementedError

    def fail(self, where: BatchError, pickled: bytes) -> None:
        """The function has raised the exception that is in `pickled`."""
        raise NotImplementedError

    def abort(self, error: BaseException) -> None:
        """The shift has ended before this order's work was done."""
        raise NotImplementedError


class _Work(NamedTuple):
    order: Order
    first: int
    items: list[Any]

    def split(self, count: int) -> tuple[_Work, _Work]:
        order, first, items = self
        return _Work(order, first, items[:count]), _Work(order, first + count, items[count:])


class _Hand:
    def __init__(self, sock: socket.socket) -> None:
        self.socket, self.rank, self.host = sock, 0, ""
        self.shift: _Shift | None = None
        self.work: _Work | None = None
        self.order: Order | None = None  # whose function it has


class _Shift:
    def __init__(self) -> None:
        self.queue: deque[_Work] = deque()
        self.hands: list[_Hand] = []
        self.end: Future[Any] | None = None  # its batch, once that is done


class Pool:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._key = connection, os.urandom(32)
        self._gate = net.Gate(self._key)
        self._shifts: dict[int, _Shift] = {}
        self._open: _Shift | None = None
        self._hands: dict[int, _Hand] = {}
        self._count, self._is_stopped = 0, False
        self._rung, self._bell = socket.socketpair()
        self._poller = select.poll()
        for source in (self._rung, self._gate):
            self._poller.register(source, select.POLLIN)
        connection.before_batch = self._close_shift
        connection.start(self._run)

    def add(self, order: Order, first: int, items: list[Any]) -> None:
        with self._connection.lock:
            if not self._open or self._open.end:
                self._open = self._begin_shift()
            self._open.queue.append(_Work(order, first, items))
        self._ring()

    def stop(self) -> None:
        self._is_stopped = True
        self._ring()

    def abandon(self) -> None:
        self._gate.close()
        for sock in (self._rung, self._bell, *(h.socket for h in self._hands.values())):
            sock.close()

    def _begin_shift(self) -> _Shift:
        from rankguard._servers.shift import work

        def ended(batch: Future[Any]) -> None:
            shift.end = batch
            self._ring()

        shift, self._count = _Shift(), self._count + 1
        number = self._count
        arguments = self._gate.address, self._key, number, self._connection.peer_timeout
        batch = self._connection.submit((work, arguments, {}), set())
        self._shifts[number] = shift
        batch.add_done_callback(ended)
        return shift

    def _close_shift(self) -> None:
        if self._open:
            self._open = None
            self._ring()

    def _ring(self) -> None:
        with contextlib.suppress(OSError):
            self._bell.send(b"!", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _run(self) -> None:
        while not (self._is_stopped and not self._shifts):
            is_idle = self._open and not self._has_work(self._open)
            ready = self._poller.poll(_LINGER * 1000 if is_idle else None)
            with self._connection.lock:  # and so after a shift that is being begun
                if not ready and self._open and not self._has_work(self._open):
                    self._open = None
            for fd, _ in ready:
                self._hear(fd)
            for number, shift in list(self._shifts.items()):
                self._advance(number, shift)
        self.abandon()

    def _has_work(self, shift: _Shift) -> bool:
        return bool(shift.queue) or any(hand.work for hand in shift.hands)

    def _hear(self, fd: int) -> None:
        if fd == self._rung.fileno():
            self._rung.recv(4096)
        elif fd == self._gate.fileno():
            for sock in self._gate.admit():
                self._hands[sock.fileno()] = _Hand(sock)
                self._poller.register(sock, select.POLLIN)
        elif hand := self._hands.get(fd):
            try:
                message = lines.receive(hand.socket)
            except OSError:  # its batch will say why
                self._let_go(hand)
            else:
                self._take(hand, message) if hand.shift else self._greet(hand, *message)

    def _greet(self, hand: _Hand, number: int, rank: int, host: str) -> None:
        with self._connection.lock:
            hand.shift, hand.rank, hand.host = self._shifts.get(number), rank, host
        hand.shift.hands.append(hand) if hand.shift else self._let_go(hand)

    def _take(self, hand: _Hand, message: Any) -> None:
        assert hand.shift and hand.work
        order, first, items = work = hand.work
        if isinstance(message, int):  # so many are given back
            hand.work, rest = work.split(len(items) - message)
            hand.shift.queue.appendleft(rest)
            order.chunks_at_once = 1
            return
        (results, failure, seconds), hand.work = message, None
        fitting = _WORTH_SENDING * len(results) / order.chunksize / max(seconds, 1e-6)
        order.chunks_at_once = max(1, min(int(fitting), 2 * order.chunks_at_once))
        self._employ(hand, hand.shift)  # first, since a callback may take long
        if printer := self._connection.printer:
            printer.drain()
        if results:
            order.deliver(first, results, hand.rank, hand.host)
        if failure:
            text, pickled = failure
            order.fail(BatchError(hand.rank, hand.host, text), pickled)

    def _employ(self, hand: _Hand, shift: _Shift) -> None:
        while shift.queue and not hand.work and hand.socket.fileno() >= 0 and not shift.end:
            order = (work := shift.queue.popleft()).order
            if not order.begin(work.first, work.items):
                continue
            hand.work, rest = work.split(order.chunks_at_once * order.chunksize)
            if rest.items:
                shift.queue.appendleft(rest)
            function, hand.order = order is not hand.order and order.function, order
            with contextlib.suppress(OSError):
                lines.send(hand.socket, (function, hand.work.items, order.chunksize))

    def _advance(self, number: int, shift: _Shift) -> None:
        for hand in shift.hands:
            self._employ(hand, shift)
        with self._connection.lock:
            if not shift.end and (shift is self._open or self._has_work(shift)):
                return
            del self._shifts[number]
            self._open = None if shift is self._open else self._open
        undone = [*(hand.work for hand in shift.hands if hand.work), *shift.queue]
        for hand in shift.hands:
            self._let_go(hand)
        error = (shift.end and shift.end.exception()) or ConnectionError(
            "no rank could connect to this process"
        )
        for order in dict.fromkeys(work.order for work in undone):
            order.abort(error)

    def _let_go(self, hand: _Hand) -> None:
        if self._hands.pop(hand.socket.fileno(), None):
            self._poller.unregister(hand.socket)
            hand.socket.close()


def of(connection: Connection) -> Pool:
    with connection.lock:
        pool: Pool = connection.pool or Pool(connection)
        connection.pool = pool
        return pool
