"""The sockets on which ranks sleep between batches: a tree with the leader at its root.

A blocking MPI receive spins, so it is used only once both sides know that data is coming. Small
messages go by the tree alone, which also keeps ranks that share a core from spinning at each other.
"""

from __future__ import annotations

import os
import pickle
import socket

from rankguard._wire.net import Gate, dial

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from mpi4py.MPI import Intracomm

FAN_OUT = 16
_JOIN_TIMEOUT = 86_400  # the supervisors' start-up timeout is the one that counts


class Severed(Exception):
    """A neighbour's socket has closed, nearly always because that rank died."""


class Neighbour:
    """One socket each way: asleep on a single one, a rank is also woken when the other reads."""

    def __init__(self, rank: int, outgoing: socket.socket, incoming: socket.socket) -> None:
        self.rank, self._outgoing = rank, outgoing
        self._incoming = open(incoming.detach(), "rb")  # noqa: SIM115

    def send(self, data: bytes) -> None:
        try:
            self._outgoing.sendall(data, socket.MSG_NOSIGNAL)
        except OSError:
            raise Severed(f"lost its connection to rank {self.rank}") from None

    def receive(self) -> Any:
        try:
            return pickle.load(self._incoming)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise Severed(f"lost its connection to rank {self.rank}") from None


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
            above, place = divmod(rank - 1, FAN_OUT)
            address, parents_key = comm.recv(source=above)
            up, down = (dial(address, parents_key, _JOIN_TIMEOUT) for _ in range(2))
            up.sendall(bytes([2 * place]))
            down.sendall(bytes([2 * place + 1]))
            self.parent = Neighbour(above, up, down)
        if gate:
            sockets: list[socket.socket] = []
            while len(sockets) < 2 * len(below):
                sockets += gate.admit(_JOIN_TIMEOUT)
            gate.close()
            sockets.sort(key=lambda sock: sock.recv(1))
            self.children = list(map(Neighbour, below, sockets[1::2], sockets[::2]))

    def send_down(self, verb: str, *details: object) -> None:
        data = pickle.dumps((verb, details), 5)
        for child in self.children:
            child.send(data)

    def send_shares(self, details: tuple[object, ...], extras: dict[str, Any]) -> None:
        """A batch whose items each go only towards their own rank."""
        shares: dict[int, dict[int, object]] = {child.rank: {} for child in self.children}
        for rank, item in extras["items"].items():
            above = rank
            while above and above not in shares:
                above = (above - 1) // FAN_OUT
            shares.get(above, {})[rank] = item
        for child in self.children:
            child.send(pickle.dumps(("run", (*details, extras | {"items": shares[child.rank]})), 5))
