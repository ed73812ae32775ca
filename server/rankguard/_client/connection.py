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
import weakref
from collections.abc import Callable, Sequence
from io import BufferedReader
from math import inf
from typing import TYPE_CHECKING, Any

from rankguard._client.futures import Batch, Condition, Watched
from rankguard._client.transport import Local, Parcels, Remote
from rankguard._errors import BatchError, BatchSkipped, WorldLost
from rankguard._wire import job, parcel, shared, spool
from rankguard._wire.channel import abridged

if TYPE_CHECKING:
    from rankguard._client.printer import Printer

MAX_QUEUED_BATCHES = 65_536
MAX_QUEUED_BYTES = 1 << 30  # one batch is always let in, whatever its size
_LONG_QUEUE, _GATHER_FOR = 64, 0.002
_RETURN_WAIT, _STUCK_WAIT = 8.0, 0.3  # for interrupted ranks; for word of others that are stuck

_IDLE_WAIT = 1.0
_SKIPPED = "an earlier batch failed, so this one ran nowhere; it can be sent again"


class Connection:
    def __init__(
        self,
        way: Local | Remote,
        size: int,
        printer: Printer | None = None,
        peer_timeout: float = inf,
    ) -> None:
        """Only a client that has attached has a printer."""
        self.size, self.printer, self.peer_timeout = size, printer, peer_timeout
        self.pool: Any = None
        self.before_batch: Callable[[], object] = lambda: None
        self.lock = threading.RLock()  # a signal handler may submit while it is held
        self._way, self._room = way, Condition(self.lock)
        self._pending: dict[int, Batch] = {}
        self._weight = self._count = self._last_failure = self._answered = self._strays = 0
        self._lost: str | None = None
        self._stuck: dict[int, str] = {}  # the hosts of ranks that an interrupt has not stopped
        self._path: list[str] = []
        self.threads: list[threading.Thread] = []
        self.start(self._read_results)
        self.start(self._read_supervisor)
        _everyone.add(self)

    def start(self, work: Callable[[], object]) -> None:
        self.threads.append(threading.Thread(target=work, name="rankguard", daemon=True))
        self.threads[-1].start()

    @property
    def is_idle(self) -> bool:
        """No rank is at work for this process, or will be in a moment."""
        with self.lock:
            self.before_batch()
        deadline = time.monotonic() + _IDLE_WAIT
        while self._answered < self._count and not self._lost and time.monotonic() < deadline:
            time.sleep(0.002)
        return self._answered >= self._count or bool(self._lost)

    def submit(
        self,
        call: object,
        owner: set[Watched],
        ranks: Sequence[int] | None = None,
        items: Sequence[object] | None = None,
    ) -> Batch:
        """With `items`, each of the ranks also gets its own."""
        label, parts = parcel.pack(call)
        parcels, weight = [parts] if parts else [], _weight(label)
        extras: dict[str, Any] = {}
        if ranks:
            extras["ranks"] = ranks
        if items is not None:
            packed = [parcel.pack(item) for item in items]
            labels = [label for label, _ in packed]
            weight += sum(map(_weight, labels))
            parcels += [parts for _, parts in packed if parts]
            extras["items"] = dict(zip(ranks or range(self.size), labels, strict=True))
        if self.printer:
            extras["printer"] = self.printer.expect(), self.peer_timeout
        batch = Batch(self, owner, weight, ranks or range(self.size))
        try:
            self._queue(batch, label, extras, parcels)
            self._way.ring()
        except KeyboardInterrupt:
            self.heed_ctrl_c()
            raise
        return batch

    def _queue(self, batch: Batch, label: parcel.Label, extras: Any, parcels: Parcels) -> None:
        with self.lock:
            while self._is_full(batch) and threading.current_thread() not in self.threads:
                self._room.wait()
            if self._lost:
                raise WorldLost(self._lost)
            if self._stuck:
                raise self._stuck_error()
            self.before_batch()
            path = None
            if sys.path != self._path:  # so that ranks find the modules beside the script
                path = [os.path.abspath(entry) for entry in sys.path]
            batch.number = self._count = self._count + 1
            batch.known_failure = self._last_failure
            self._way.append((batch.number, self._last_failure, path, label, extras), parcels)
            if path is not None:
                self._path = list(sys.path)
            self._pending[batch.number] = batch
            self._weight += batch.weight
            batch.owner.add(batch)

    def tell(self, *message: object) -> None:
        with self.lock, contextlib.suppress(OSError):
            self._way.channel.send(*message)

    def report(self, error: BatchError) -> int:
        """A failure that is no whole batch's. Returns the number under which the job knows it."""
        with self.lock:
            number = self._strays = self._strays - 1
        self.tell("unreadable", number, error.rank, error.traceback)
        vars(error)["_rankguard_batch"] = f"{self._way.id}.{number}"
        return number

    def interrupt(self) -> None:
        """All batches so far. Raises if a rank does not come back."""
        with self.lock:
            number = self._last_failure = self._count
            self.before_batch()
            self.tell("interrupt", number)
            self._way.ring()
            self._room.wait_for(lambda: min(self._pending, default=inf) > number, _RETURN_WAIT)
            if self._stuck:
                raise self._stuck_error()

    def heed_ctrl_c(self) -> None:
        """In a task it is the whole job's, and the ranks stay up so that the task can save."""
        if self.printer:
            self.interrupt()

    def close(self, reason: str) -> None:
        if self not in _everyone:
            return
        _everyone.discard(self)
        self._lose(reason)
        for sock in self._way.sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        for part in filter(None, (self.pool, self.printer)):
            part.stop()
        for thread in set(self.threads) - {threading.current_thread()}:
            thread.join(_RETURN_WAIT)  # it may be in a callback
        self._way.close()

    def abandon(self) -> None:
        """In a forked child: let go of what is the parent's, so that its exit is seen."""
        self.lock = threading.RLock()
        self._lost = "this connection belongs to the parent process; connect again after a fork"
        self._way.close()
        for part in filter(None, (self.pool, self.printer)):
            part.abandon()
        self.pool = self.printer = None

    def _is_full(self, batch: Batch) -> bool:
        return bool(self._pending and not self._lost) and (
            len(self._pending) >= MAX_QUEUED_BATCHES
            or self._weight + batch.weight > min(MAX_QUEUED_BYTES, spool.most_queued())
        )

    def _take(self, number: int) -> Batch | None:
        with self.lock:
            if batch := self._pending.pop(number, None):
                self._weight -= batch.weight
                self._room.notify_all()
            return batch

    def _read_results(self) -> None:
        # Not the socket's own file object, whose lock a forked child could inherit held.
        with open(self._way.results.fileno(), "rb", closefd=False) as stream:
            try:
                while at_hand := len(stream.peek()):
                    (length,) = parcel.LENGTH.unpack(stream.read(parcel.LENGTH.size))
                    number, labels = pickle.loads(stream.read(length))
                    self._answered, self._stuck = number, {}
                    if self.printer:
                        self.printer.drain()
                    if isinstance(labels, dict):
                        self._read_result(number, labels, stream)
                    elif labels:  # or it has failed, which the supervisor tells
                        self._fail_interrupted(number, BatchError(*labels))
                    caught_up = at_hand == parcel.LENGTH.size + length
                    if caught_up and len(self._pending) > _LONG_QUEUE:
                        time.sleep(_GATHER_FOR)  # waking for each result would slow the ranks
            except (EOFError, OSError, pickle.UnpicklingError, struct.error):
                return  # the supervisor says why
            except MemoryError:
                self._lose("this process has no memory or descriptor left for a batch's results")

    def _read_result(self, number: int, labels: dict[int, Any], stream: BufferedReader) -> None:
        ranks, large, results = sorted(labels), {}, {}
        for rank in ranks:
            if type(labels[rank]) is not bytes:
                large[rank] = self._read_parts(labels[rank], stream)
        try:
            for rank in ranks:
                results[rank] = parcel.unpack(labels[rank], large.get(rank, ()))
        except BaseException:
            text = abridged(f"Its result cannot be rebuilt in the task:\n{traceback.format_exc()}")
            self.tell("unreadable", number, rank, text)
            return
        if batch := self._take(number):
            if labels:
                batch.succeed([results[rank] for rank in batch.ranks])
            else:
                batch.set_exception(BatchSkipped(_SKIPPED))

    def _read_parts(self, label: Any, stream: BufferedReader) -> list[memoryview]:
        """They follow the message or, if the label is a tuple, are in a file."""
        if isinstance(label, list):
            parts = parcel.allocate(label)
            if any(stream.readinto(piece) < piece.nbytes for piece in parcel.pieces(parts)):
                raise EOFError
            return parts
        assert isinstance(self._way, Local)
        data, fds, _, _ = socket.recv_fds(self._way.files, 1, 1)
        if not fds:
            raise MemoryError if data else EOFError
        try:
            return shared.parts(fds[0], 0, label[0])
        finally:
            os.close(fds[0])

    def _read_supervisor(self) -> None:
        try:
            while True:
                match self._way.channel.receive():
                    case ["failed", number, rank, host, text, skips]:
                        if self.printer:
                            self.printer.drain()
                        self._fail(number, BatchError(rank, host, text), skips)
                    case ["stuck", number, rank, host] if number > self._answered:
                        if not self._stuck:
                            threading.Timer(_STUCK_WAIT, self._give_up).start()
                        self._stuck = self._stuck | {rank: host}
                    case ["lost", reason]:
                        self._lose(reason)
        except OSError as error:
            how = "has ended or restarted" if isinstance(error, ConnectionError) else "is cut off"
            gone = f"the job {how}; rankguard report says why"
            self._lose(gone if self.printer else "the job's rankguard is gone")

    def _stuck_error(self) -> BatchError:
        (rank, host), *others = sorted(self._stuck.items())
        more = "".join(f", nor has rank {other} on {where}" for other, where in others[:7])
        words = f"Rank {rank} on {host} has not come back from the interrupt{more}."
        return BatchError(rank, host, f"{words} Such a rank is usually in C code; see restart().")

    def _give_up(self) -> None:
        with self.lock:
            error, first = self._stuck and self._stuck_error(), min(self._pending, default=0)
        if isinstance(error, BatchError):
            self._fail_interrupted(first, error)

    def _fail_interrupted(self, number: int, error: BatchError) -> None:
        """That was asked for, so nobody need look at it."""
        if batch := self._pending.get(number):
            batch.owner.discard(batch)
        self._fail(number, error, skips=True, is_the_jobs=False)

    def _fail(self, number: int, error: BatchError, skips: bool, is_the_jobs: bool = True) -> None:
        with self.lock:
            # The leader skips just the batches that were sent before this is set.
            self._last_failure = max(self._last_failure, number)
            failed, later = self._take(number), list(self._pending.values()) if skips else []
            behind = [self._take(b.number) for b in later if b.known_failure < number < b.number]
        for batch in filter(None, (failed, *behind)):
            exception = error if batch is failed else BatchSkipped(_SKIPPED)
            if is_the_jobs:  # if it ends the task, the start-up hook names the batch as the cause
                vars(exception)["_rankguard_batch"] = f"{self._way.id}.{number}"
            batch.set_exception(exception)

    def _lose(self, reason: str) -> None:
        with self.lock:
            self._lost, self._stuck = self._lost or reason, {}
            batches = [self._take(number) for number in list(self._pending)]
        for batch in filter(None, batches):
            batch.set_exception(WorldLost(self._lost))


def _weight(label: parcel.Label) -> int:
    return sum(label) if isinstance(label, list) else len(label)


_lock = threading.Lock()
_current: Connection | None = None
_everyone: weakref.WeakSet[Connection] = weakref.WeakSet()


def of_task() -> Connection:
    global _current
    if not job.supervised:
        raise RuntimeError(
            "there is no rankguard job to connect to. Start this program under one, for example: "
            "rankguard -n 4 --serve python task.py. Or call rankguard.start(4)."
        )
    if job.role == "each":
        raise RuntimeError(
            "this program runs on every rank, so there is no world for it to connect to. "
            "To run it once, as the task of a served job, give rankguard the flag --serve."
        )
    if job.role != "task":
        raise RuntimeError("only the task of a served job can connect, and not a rank or a helper")
    with _lock:
        _current = _current or Connection(Local(), job.size())
        return _current


def _after_fork() -> None:
    global _current, _lock
    while _everyone:
        _everyone.pop().abandon()
    _current, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
