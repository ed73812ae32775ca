"""The sockets on which ranks sleep between batches: a tree with the leader at its root.

A blocking MPI receive spins, so it is used only once both sides know that data is coming. Small
messages go by the tree alone, which also keeps ranks that share a core from spinning at each other.
"""

from __future__ import annotations

import os
import pickle
import select
import socket

from rankguard._net import Gate, dial
from rankguard._parcel import LENGTH, frame

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from mpi4py.MPI import Intracomm

FAN_OUT = 16
_CHUNK = 1 << 16
_JOIN_TIMEOUT = 86_400  # the supervisors' start-up timeout is the one that counts


class Severed(Exception):
    """A neighbour's socket has closed, nearly always because that rank died."""


class Neighbour:
    def __init__(self, sock: socket.socket, rank: int) -> None:
        self.socket = sock
        self.rank = rank
        self._rest = b""
        # Asleep in recv, a rank would also be woken each time the other side reads.
        self._poller = select.poll()
        self._poller.register(sock, select.POLLIN)

    def send(self, framed: bytes) -> None:
        try:
            self.socket.sendall(framed, socket.MSG_NOSIGNAL)
        except OSError:
            raise Severed(f"lost its connection to rank {self.rank}") from None

    def receive(self) -> Any:
        data = self._rest or self._read(_CHUNK, 0)
        while len(data) < LENGTH.size:
            data += self._read(_CHUNK, 0)
        end = LENGTH.size + LENGTH.unpack_from(data)[0]
        while len(data) < end:
            data += self._read(end - len(data), socket.MSG_WAITALL)
        self._rest = data[end:]
        return pickle.loads(data[LENGTH.size : end])

    def _read(self, size: int, flags: int) -> bytes:
        self._poller.poll()
        try:
            if data := self.socket.recv(size, flags):
                return data
        except OSError:
            pass
        raise Severed(f"lost its connection to rank {self.rank}")


class Tree:
    def __init__(self, comm: Intracomm, interface: str | None) -> None:
        rank, size = comm.rank, comm.size
        below = range(rank * FAN_OUT + 1, min(size, (rank + 1) * FAN_OUT + 1))
        self.parent: Neighbour | None = None
        self.children: list[Neighbour] = []
        key = os.urandom(32)
        gate = Gate(key, interface) if below else None
        for child in below:
            assert gate
            comm.send((gate.address, key), child)
        if rank:
            above = (rank - 1) // FAN_OUT
            address, parents_key = comm.recv(source=above)
            self.parent = Neighbour(dial(address, parents_key, _JOIN_TIMEOUT), above)
            self.parent.send(frame(rank))
        if gate:
            while len(self.children) < len(below):
                for sock in gate.admit(_JOIN_TIMEOUT):
                    self.children.append(Neighbour(sock, -1))
            gate.close()
        for neighbour in self.children:
            neighbour.rank = neighbour.receive()

    def send_down(self, verb: str, *details: object) -> None:
        data = frame((verb, details))
        for child in self.children:
            child.send(data)
