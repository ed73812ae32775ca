"""What every rank does with a batch, and the whole life of a follower.

Down the tree go the verbs "run", with a batch, "collect" and "exit". Up comes one answer per
batch: the worst outcome below, and each rank's label. The next batch starts only after the leader
has that answer, which is why a batch behind a failed one has run nowhere.
"""

from __future__ import annotations

import os
import pickle
import signal
import sys
import time

from rankguard._servers import open_files
from rankguard._wire import board, parcel, script, shared
from rankguard._wire.board import INTERRUPT, MOVED, RUNNING, WHEN, WORK
from rankguard._wire.channel import abridged

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

    from mpi4py.MPI import Intracomm

    from rankguard._process.attachment import Attachment
    from rankguard._servers.printing import Printing
    from rankguard._servers.tree import Tree
    from rankguard._servers.values import Values
    from rankguard._wire.parcel import Label

# A result that cannot be pickled spoils its own call; an exception also skips those behind it.
DONE, SPOILED, RAISED, INTERRUPTED = range(4)
CANNOT_REBUILD = "The function or its arguments cannot be rebuilt on the rank:\n"
CANNOT_PICKLE = "The function's result cannot be pickled:\n"

current: Rank | None = None


class Rank:
    def __init__(self, comm: Intracomm, tree: Tree, attachment: Attachment) -> None:
        global current
        self.comm, self.tree, self.attachment = comm, tree, attachment
        self.number, self._pid, self._board = comm.rank, os.getpid(), attachment.board
        self.result: list[memoryview] = []  # the parts of a large result, until it is collected
        self.unshared: dict[int, list[memoryview]] = {}  # the leader's parcels that fit no file
        self.was_interrupted, self._everyone = False, range(comm.size)
        self.meanwhile: Callable[[], object] = lambda: None  # while the ranks below are busy
        self._result_file: int | None = None
        self._is_beside_leader = comm.bcast(shared.host()) == shared.host()
        self._values: Values | None = None
        self._printing: Printing | None = None
        signal.signal(board.INTERRUPTING, self._heed_interrupt)
        current = self

    def follow(self) -> None:
        parent = self.tree.parent
        assert parent
        while True:
            verb, details = parent.receive()
            if verb == "run":
                parent.send(pickle.dumps(self.run(*details), 5))
                continue
            self.tree.send_down(verb, *details)
            if verb != "collect":
                return
            for piece in parcel.pieces(self.result if self.number in details[0] else ()):
                self.comm.Send(piece, 0)
            self.drop_result()

    def run(
        self, batch: tuple[int, int], path: list[str] | None, label: Label, extras: dict[str, Any]
    ) -> tuple[int, dict[int, Any]]:
        """A batch, here and below. `extras` may have its ranks, items, file and printer."""
        if "items" in extras:
            self.tree.send_shares((batch, path, label), extras)
        elif self.tree.children:
            self.tree.send_down("run", batch, path, label, extras)
        if self.result:
            self.drop_result()
        if path:
            sys.path[:0] = [entry for entry in path if entry not in sys.path]
        ranks = extras.get("ranks") or self._everyone
        parcels = self._fetch(label, ranks, extras) if extras else [(label, [])]
        outcome, labels = DONE, {}
        if self.number in ranks:
            outcome, labels[self.number] = self._call(batch, parcels, extras.get("printer"))
        del parcels
        open_files.hold()
        self.meanwhile()
        for child in self.tree.children:
            theirs, below = child.receive()
            outcome = max(outcome, theirs)
            labels.update(below)
        self.advance(WORK)
        return outcome, labels

    def advance(self, slot: int = MOVED) -> None:
        self._board[slot] += 1
        self._board[WHEN] = time.monotonic_ns()

    def drop_result(self) -> None:
        if self._result_file is not None:
            os.close(self._result_file)
        self.result, self._result_file = [], None

    def _fetch(self, label: Label, ranks: Any, extras: dict[str, Any]) -> list[tuple[Label, Any]]:
        """The call, and this rank's item if there are items."""
        items, parts, own = extras.get("items", {}), [], []
        if file := extras.get("file"):
            from rankguard._servers.values import Values

            self._values = self._values or Values(self.comm, self.advance, self.unshared)
            parts, own = self._values.common(label, file, ranks), self._values.item(items, file)
            self.unshared.clear()
        item = items.get(self.number)
        return [(label, parts), (item[0], own)] if item else [(label, parts)]

    def _call(self, batch: tuple[int, int], parcels: list[Any], printer: Any) -> tuple[int, Any]:
        """With the result's label, or where an interrupt has halted it."""
        outcome, preface, self.was_interrupted = RAISED, CANNOT_REBUILD, False
        if printer:
            self._divert(printer)
        try:
            try:
                self._board[RUNNING] = board.code(*batch)
                if self._board[INTERRUPT]:
                    self._heed_interrupt()
                if parcels[1:]:
                    call = script.Call()
                    function, args, kwargs = call.load(parcel.unpack, *parcels[0])
                    args = call.load_item(parcel.unpack, *parcels[1]), *args
                else:
                    function, args, kwargs = parcel.unpack(*parcels[0])
                preface = ""
                value = function(*args, **kwargs)
            finally:
                if not (is_forked := os.getpid() != self._pid):
                    self._board[RUNNING] = 0
            if is_forked:
                raise SystemExit
            outcome, preface = SPOILED, CANNOT_PICKLE
            mine, self.result = parcel.pack(value)
        except BaseException as error:
            if os.getpid() != self._pid:
                _end_forked_child(error)
            self._board[RUNNING] = 0
            self._finish_printing(printer)
            if self.was_interrupted:
                return INTERRUPTED, {
                    "halt": (self.number, os.uname().nodename, describe(error, ""))
                }
            text = describe(error, preface)
            self.attachment.tell("failed", "{}.{}".format(*batch), text, outcome == RAISED)
            return outcome, b""
        self._finish_printing(printer)
        return DONE, self._in_file(mine) if self.result else mine

    def _heed_interrupt(self, *_: object) -> None:
        if board.interrupted(self._board) and os.getpid() == self._pid:
            self.was_interrupted = True
            raise KeyboardInterrupt

    def _in_file(self, sizes: Any) -> Any:
        """A label that also says where the leader can find the parts, if that is worth while."""
        if not self._is_beside_leader or sum(sizes) < shared.WORTH_A_FILE:
            return sizes
        try:
            self._result_file = shared.write([self.result])
        except OSError:
            return sizes
        return sizes, shared.handle(self._result_file)

    def _divert(self, printer: Any) -> None:
        from rankguard._servers.printing import Printing

        self._printing = self._printing or Printing()
        self._printing.divert(*printer)

    def _finish_printing(self, printer: Any) -> None:
        flush()
        if printer and self._printing:
            self._printing.restore()


def describe(error: BaseException, preface: str) -> str:
    import traceback

    frames = error.__traceback__ and error.__traceback__.tb_next  # without the caller's
    return abridged(preface + "".join(traceback.format_exception(type(error), error, frames)))


def _end_forked_child(error: BaseException) -> NoReturn:
    """As at the end of a script. It must neither answer for the rank nor finalize MPI."""
    code = (error.code or 0) if isinstance(error, SystemExit) else None
    if not isinstance(code, int):
        sys.__excepthook__(type(error), error, error.__traceback__)
    flush()
    os._exit(code & 0xFF if isinstance(code, int) else 1)


def flush() -> None:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except Exception:  # the batch has closed or replaced them
        pass
