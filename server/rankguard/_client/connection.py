"""One process's connection to the world, shared by all its `World` objects so that order is total.

Batches go to the leader through the spool, and results come back on a socket. Failures come from
the supervisor instead, because the leader may be blocked in the very batch that failed.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from io import BufferedReader
from typing import Any

from rankguard._errors import BatchError, BatchSkipped, WorldLost
from rankguard._process.attachment import attached
from rankguard._wire import job, parcel
from rankguard._wire.board import QUEUED
from rankguard._wire.channel import Channel, abridged
from rankguard._wire.spool import SpoolWriter

MAX_QUEUED_BATCHES = 65_536
MAX_QUEUED_BYTES = 1 << 30  # one batch is always let in, whatever its size
_LONG_QUEUE, _GATHER_FOR = 64, 0.002

_SKIPPED = "an earlier batch failed, so this one ran nowhere; it can be sent again"


class Batch(Future[list[Any]]):
    """A future that tells the supervisor when its failure has been looked at."""

    def __init__(self, connection: Connection, owner: set[Batch], weight: int) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # a queued batch cannot be taken back
        self.number = 0
        self.weight = weight
        self._connection = connection
        self._owner = owner  # holds it until it has succeeded or been looked at

    def result(self, timeout: float | None = None) -> list[Any]:
        self.exception(timeout)
        return super().result()

    def wait(self, timeout: float | None = None) -> BaseException | None:
        """Its exception, which does not count as looked at."""
        if threading.current_thread() in self._connection.threads and not self.done():
            raise RuntimeError("a batch's callback cannot wait for another batch")
        return super().exception(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = self.wait(timeout)
        if error and self in self._owner:
            self._owner.discard(self)
            if isinstance(error, BatchError):
                self._connection.tell("seen", self.number)
        return error

    def add_done_callback(self, fn: Callable[[Future[list[Any]]], object]) -> None:
        def call(_: object) -> None:
            self.exception()
            try:
                fn(self)
            except (SystemExit, KeyboardInterrupt) as error:
                if threading.current_thread() not in self._connection.threads:
                    raise
                # The base class logs this. The original would end the thread that we all wait on.
                raise RuntimeError("a batch's callback cannot end the task") from error

        super().add_done_callback(call)

    def succeed(self, results: list[Any]) -> None:
        self._owner.discard(self)
        self.set_result(results)


class Connection:
    def __init__(self) -> None:
        if not job.supervised:
            raise RuntimeError(
                "there is no rankguard job to connect to. "
                "Start this program under one, for example: rankguard -n 4 python task.py"
            )
        if job.role != "task":
            raise RuntimeError(
                "only the task of a served job can connect; this process is a rank "
                + ("of an --each job" if job.role == "each" else "or a helper")
            )
        self._spool = SpoolWriter()
        self._socket, leaders_end = socket.socketpair()
        self._socket.settimeout(None)
        try:
            with leaders_end:
                fds = [self._spool.fd, leaders_end.fileno()]
                self._channel = Channel("client", sys.version_info[:2], fds=fds)
            self._id, refusal = self._channel.receive()
        except OSError as error:
            refusal = f"cannot reach this job's supervisor: {error}"
        if refusal:
            os.close(self._spool.fd)
            self._socket.close()
            raise RuntimeError(refusal)
        self._board = attached().board
        self._lock = threading.RLock()  # a signal handler may submit while it is held
        self._room = threading.Condition(self._lock)
        self._pending: dict[int, Batch] = {}
        self._weight = self._count = 0
        self._last_failure = 0
        self._lost: str | None = None
        self._path: list[str] = []
        self.threads = [
            threading.Thread(target=read, name="rankguard", daemon=True)
            for read in (self._read_results, self._read_supervisor)
        ]
        for thread in self.threads:
            thread.start()

    def submit(self, call: object, owner: set[Batch]) -> Batch:
        label, parts = parcel.pack(call)
        batch = Batch(self, owner, sum(label) if isinstance(label, list) else len(label))
        with self._lock:
            while self._is_full(batch) and threading.current_thread() not in self.threads:
                self._room.wait()
            if self._lost:
                raise WorldLost(self._lost)
            path = None
            if sys.path != self._path:  # so that ranks find the modules beside the script
                path = [os.path.abspath(entry) for entry in sys.path]
            batch.number = self._count = self._count + 1
            message = (time.monotonic_ns(), batch.number, self._last_failure, path, label)
            self._spool.append(message, parts)
            self._board[QUEUED] += 1
            if path is not None:
                self._path = list(sys.path)
            self._pending[batch.number] = batch
            self._weight += batch.weight
            owner.add(batch)
        # A full socket has rung the leader already, and its death is the supervisor's to report.
        with contextlib.suppress(OSError):
            self._socket.send(b"!", socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        return batch

    def tell(self, *message: object) -> None:
        with self._lock, contextlib.suppress(OSError):
            self._channel.send(*message)

    def abandon(self) -> None:
        """In a forked child: let go of what is the parent's, so that its exit is seen."""
        self._lock = threading.RLock()
        self._lost = "this connection belongs to the parent process; connect again after a fork"
        for sock in (self._socket, self._channel.socket):
            os.close(sock.detach())
        os.close(self._spool.fd)

    def _is_full(self, batch: Batch) -> bool:
        return bool(self._pending and not self._lost) and (
            len(self._pending) >= MAX_QUEUED_BATCHES
            or self._weight + batch.weight > MAX_QUEUED_BYTES
        )

    def _take(self, number: int) -> Batch | None:
        with self._lock:
            if batch := self._pending.pop(number, None):
                self._weight -= batch.weight
                self._room.notify_all()
            return batch

    def _read_results(self) -> None:
        # Not the socket's own file object, whose lock a forked child could inherit held.
        with open(self._socket.fileno(), "rb", closefd=False) as stream:
            try:
                while at_hand := len(stream.peek()):
                    (length,) = parcel.LENGTH.unpack(stream.read(parcel.LENGTH.size))
                    number, labels = pickle.loads(stream.read(length))
                    self._read_result(number, labels, stream)
                    caught_up = at_hand == parcel.LENGTH.size + length
                    if caught_up and len(self._pending) > _LONG_QUEUE:
                        time.sleep(_GATHER_FOR)  # waking for each result would slow the ranks
            except (EOFError, OSError, pickle.UnpicklingError, struct.error):
                return  # the supervisor says why
            except MemoryError:
                self._lose("this process has no memory left for a batch's results")

    def _read_result(self, number: int, labels: dict[int, Any], stream: BufferedReader) -> None:
        large = {}
        for rank in range(len(labels)):
            if isinstance(labels[rank], list):
                large[rank] = parcel.allocate(labels[rank])
                if any(stream.readinto(p) < p.nbytes for p in parcel.pieces(large[rank])):
                    raise EOFError
        results: list[Any] = []
        try:
            for rank in range(len(labels)):
                results.append(parcel.unpack(labels[rank], large.get(rank, ())))
        except BaseException:
            text = abridged(f"Its result cannot be rebuilt in the task:\n{traceback.format_exc()}")
            self.tell("unreadable", number, len(results), text)
            return
        if batch := self._take(number):
            if labels:
                batch.succeed(results)
            else:
                batch.set_exception(BatchSkipped(_SKIPPED))

    def _read_supervisor(self) -> None:
        try:
            while True:
                match self._channel.receive():
                    case ["failed", number, rank, host, text, skips]:
                        self._fail(number, BatchError(rank, host, text), skips)
                    case ["lost", reason]:
                        self._lose(reason)
        except OSError:
            self._lose("this job's supervisor is gone")

    def _fail(self, number: int, error: BatchError, skips: bool) -> None:
        with self._lock:
            # The leader skips just the batches that were sent before this is set.
            self._last_failure = max(self._last_failure, number)
            failed = self._take(number)
            behind = [
                self._take(later) for later in list(self._pending) if skips and later > number
            ]
        for batch in filter(None, (failed, *behind)):
            exception = error if batch is failed else BatchSkipped(_SKIPPED)
            # If it ends the task, the start-up hook names the batch as the cause.
            vars(exception)["_rankguard_batch"] = f"{self._id}.{number}"
            batch.set_exception(exception)

    def _lose(self, reason: str) -> None:
        with self._lock:
            self._lost = self._lost or reason
            batches = [self._take(number) for number in list(self._pending)]
        for batch in filter(None, batches):
            batch.set_exception(WorldLost(self._lost))


_lock = threading.Lock()
_current: Connection | None = None


def shared() -> Connection:
    global _current
    with _lock:
        _current = _current or Connection()
        return _current


def _after_fork() -> None:
    global _current, _lock
    if _current:
        _current.abandon()
    _current, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
