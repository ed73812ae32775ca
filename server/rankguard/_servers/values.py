"""Bringing a batch's large values from the leader's file to the ranks.

One rank on each host, its *head*, gets the arguments that all share, and the others map its file.
A scattered item goes to its own rank alone. Where `ulimit -f` allows no such file, each rank gets a
copy by MPI.
"""

from __future__ import annotations

import os

from rankguard._wire import memfd, parcel, shared

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection

    from mpi4py.MPI import Intracomm

    from rankguard._wire.parcel import Label

    Handle = tuple[int, int, int]


class Values:
    """Every rank makes one at the same batch."""

    def __init__(
        self, comm: Intracomm, advance: Callable[[], object], unshared: dict[int, list[memoryview]]
    ) -> None:
        """`unshared` has the leader's parcels by their places, while a batch has no file."""
        self._unshared, self._largest = unshared, min(comm.allgather(memfd.largest()))
        self._comm, self._advance, self._rank = comm, advance, comm.rank
        probe, host = shared.create(0), shared.host()
        hosts, handles = zip(*comm.allgather((host, shared.handle(probe))), strict=True)
        try:
            os.close(shared.borrow(*handles[head := hosts.index(host)]))
        except OSError:  # as between two containers
            head = self._rank
        self._heads: list[int] = comm.allgather(head)
        os.close(probe)
        self._among_heads = comm.Split(int(head != self._rank))

    def common(self, label: Label, file: Handle, ranks: Collection[int]) -> list[memoryview]:
        if isinstance(label, bytes):
            return []
        if file == shared.NO_FILE or shared.span(label) > self._largest:
            return self._copy_to_each(label, file, ranks)
        me, head, comm = self._rank, self._heads[self._rank], self._comm
        far = sorted({self._heads[rank] for rank in ranks} - {0})
        is_for_all = len(far) == len(set(self._heads)) - 1
        if head == 0:
            if me == 0 and far:
                self._move(self._read(file, 0, label), far, is_for_all)
            return self._read(file, 0, label) if me in ranks else []
        if me != head and me in ranks:
            parts = self._read(comm.recv(source=head), 0, label)
            comm.send(None, head)
            return parts
        if me not in far:
            return []
        fd = shared.create(shared.span(label))
        try:
            self._move(shared.parts(fd, 0, label, to_fill=True), far, is_for_all)
            for rank in ranks:
                if rank != me and self._heads[rank] == me:
                    comm.send(shared.handle(fd), rank)
                    comm.recv(source=rank)
            return shared.parts(fd, 0, label)
        finally:
            os.close(fd)

    def item(self, items: dict[int, tuple[Label, int]], file: Handle) -> list[memoryview]:
        """Each has its place in the file. Only the leader knows them all."""

        def is_far(rank: int) -> bool:
            return bool(rank if file == shared.NO_FILE else self._heads[rank])

        for rank, (label, start) in items.items() if self._rank == 0 else ():
            if is_far(rank) and isinstance(label, list):
                self._move(self._read(file, start, label), [rank], False)
        label, start = items.get(self._rank, (b"", 0))
        if isinstance(label, bytes):
            return []
        if not is_far(self._rank):
            return self._read(file, start, label)
        self._move(parts := parcel.allocate(label), [], False)
        return parts

    def _copy_to_each(
        self, sizes: list[int], file: Handle, ranks: Collection[int]
    ) -> list[memoryview]:
        if self._rank and self._rank not in ranks:
            return []
        parts = parcel.allocate(sizes) if self._rank else self._read(file, 0, sizes)
        self._move(parts, [rank for rank in ranks if rank], False)
        return parts

    def _read(self, file: Handle, start: int, sizes: list[int]) -> list[memoryview]:
        if file == shared.NO_FILE:
            return self._unshared[start]
        fd = os.dup(file[1]) if file == self._own(file[1]) else shared.borrow(*file)
        try:
            return shared.parts(fd, start, sizes)
        finally:
            os.close(fd)

    def _own(self, fd: int) -> Handle | None:
        return shared.handle(fd) if self._rank == 0 else None

    def _move(self, parts: list[memoryview], to: list[int], is_for_all: bool) -> None:
        """From the leader."""
        for piece in parcel.pieces(parts):
            if is_for_all:
                self._among_heads.Bcast(piece)
            elif self._rank:
                self._comm.Recv(piece, 0)
            else:
                for rank in to:
                    self._comm.Send(piece, rank)
            self._advance()
