"""What every rank does with a batch, and the whole life of a follower.

Down the tree go the verbs "run", with a batch, "collect" and "exit". Up comes one answer per
batch: the worst outcome below, and each rank's label. The next batch starts only after the leader
has that answer, which is why a batch behind a failed one has run nowhere.
"""

from __future__ import annotations

import os
import pickle
import sys
import time

from rankguard._wire import parcel
from rankguard._wire.board import MOVED, WHEN, WORK
from rankguard._wire.channel import abridged

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn

    from mpi4py.MPI import Intracomm

    from rankguard._process.attachment import Attachment
    from rankguard._servers.tree import Tree
    from rankguard._wire.parcel import Label

# A result that cannot be pickled spoils its own call; an exception also skips those behind it.
DONE, SPOILED, RAISED = 0, 1, 2


class Rank:
    def __init__(self, comm: Intracomm, tree: Tree, attachment: Attachment) -> None:
        self.comm, self.tree, self.attachment = comm, tree, attachment
        self.number, self._pid = comm.rank, os.getpid()
        self.result: list[memoryview] = []  # the parts of a large result, until it is collected

    def gather(self, outcome: int, mine: Label) -> tuple[int, dict[int, Label]]:
        """Wait for the ranks below, and add their answers to this one's."""
        labels = {self.number: mine}
        for child in self.tree.children:
            theirs, below = child.receive()
            outcome = max(outcome, theirs)
            labels.update(below)
        self.advance(WORK)
        return outcome, labels

    def follow(self) -> None:
        parent = self.tree.parent
        assert parent
        while True:
            verb, details = parent.receive()
            if self.tree.children:
                self.tree.send_down(verb, *details)
            if verb == "run":
                parent.send(pickle.dumps(self.gather(*self.call(*details)), 5))
            elif verb == "collect":
                self._hand_in()
            else:
                return

    def advance(self, slot: int = MOVED) -> None:
        self.attachment.board[slot] += 1
        self.attachment.board[WHEN] = time.monotonic_ns()

    def _hand_in(self) -> None:
        for piece in parcel.pieces(self.result):
            self.comm.Send(piece, 0)
        self.result = []

    def _share(self, label: Label, fill: Callable[[memoryview], None] | None) -> list[memoryview]:
        parts = parcel.allocate(label)
        for piece in parcel.pieces(parts):
            if fill:
                fill(piece)
            self.comm.Bcast(piece)
            self.advance()
        return parts

    def call(
        self,
        batch: str,
        path: list[str] | None,
        label: Label,
        fill: Callable[[memoryview], None] | None = None,
    ) -> tuple[int, Label]:
        """Run a batch on this rank. `fill` reads the leader's copy of a large argument."""
        self.result = []
        if path:
            sys.path[:0] = [entry for entry in path if entry not in sys.path]
        parts = [] if isinstance(label, bytes) else self._share(label, fill)
        outcome, preface = RAISED, "The function or its arguments cannot be rebuilt on the rank:\n"
        try:
            function, args, kwargs = parcel.unpack(label, parts)
            preface = ""
            value = function(*args, **kwargs)
            if os.getpid() != self._pid:
                raise SystemExit
            outcome, preface = SPOILED, "The function's result cannot be pickled:\n"
            mine, self.result = parcel.pack(value)
        except BaseException as error:
            if os.getpid() != self._pid:
                _end_forked_child(error)
            import traceback

            frames = error.__traceback__ and error.__traceback__.tb_next  # without this one
            text = preface + "".join(traceback.format_exception(type(error), error, frames))
            _flush()
            self.attachment.tell("failed", batch, abridged(text), outcome == RAISED)
            return outcome, b""
        _flush()
        return DONE, mine


def _end_forked_child(error: BaseException) -> NoReturn:
    """As at the end of a script. It must neither answer for the rank nor finalize MPI."""
    code = (error.code or 0) if isinstance(error, SystemExit) else None
    if not isinstance(code, int):
        sys.__excepthook__(type(error), error, error.__traceback__)
    _flush()
    os._exit(code & 0xFF if isinstance(code, int) else 1)


def _flush() -> None:
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except Exception:  # the batch has closed or replaced them
        pass
