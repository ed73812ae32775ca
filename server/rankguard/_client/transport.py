"""The ways between a client and the world: batches, results, and the supervisor's channel.

A client on rank 0's host has them directly. One elsewhere has three sockets to the holder, which
has them on its behalf.
"""

from __future__ import annotations

import contextlib
import os
import queue
import socket
import sys
import threading
import time
from itertools import chain
from math import inf
from typing import Any

from rankguard._process.attachment import Attachment, attached
from rankguard._wire import lines, net, parcel, shared
from rankguard._wire.board import QUEUED
from rankguard._wire.channel import Channel
from rankguard._wire.spool import SpoolWriter

Parcels = list[list[memoryview]]  # the parts of each that is large
DIAL_TIMEOUT = 30
_AT_ONCE = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def _as_timeout(seconds: float) -> float | None:
    return seconds if seconds < threading.TIMEOUT_MAX else None


class Local:
    def __init__(
        self, at: tuple[str, str] | None = None, version: Any = None, patience: float = inf
    ) -> None:
        """`at` is the supervisor's address and token, for a client that has attached.

        `version` is the Python's of one elsewhere, which can take no file.
        `patience` is how long the supervisor may take to answer.
        """
        sequel, far_sequel = socket.socketpair()
        self._spool = SpoolWriter(sequel)
        (self.results, far), (self.files, far_files) = socket.socketpair(), socket.socketpair()
        self.sockets = [self.results, self.files, sequel]
        try:
            with far, far_files, far_sequel:
                fds = [self._spool.fd, far.fileno(), far_files.fileno(), far_sequel.fileno()]
                terms = {"is_guest": bool(at), "takes_files": not version, "has_sequel": True}
                self.channel = Channel(
                    "client", version or sys.version_info[:2], terms, fds=fds, at=at
                )
            self.sockets.append(self.channel.socket)
            self.channel.socket.settimeout(_as_timeout(patience))
            self.id, refusal = self.channel.receive()
        except OSError as error:
            refusal = f"cannot reach the job's rankguard: {error}"
        if refusal:
            self.close()
            raise RuntimeError(refusal)
        for sock in self.sockets:
            sock.settimeout(None)
        attachment = Attachment("process", at) if at else attached()
        self._board = attachment.board
        self.sockets += [attachment.channel.socket] if at and attachment.channel else []

    def append(self, message: tuple[Any, ...], parcels: Parcels) -> None:
        """`message` begins with the batch's number."""
        is_in_file = bool(parcels) and self._pass_file(message[0], parcels)
        parts = list(chain(*parcels)) if parcels and not is_in_file else []
        self._spool.append((time.monotonic_ns(), *message, is_in_file), parts)
        self._board[QUEUED] += 1

    def ring(self) -> None:
        """Last of all, since the leader may take this processor at once."""
        try:  # noqa: SIM105
            self.results.send(b"!", _AT_ONCE)
        except OSError:  # a full one has rung already, and a death is the supervisor's to report
            pass

    def close(self) -> None:
        for sock in self.sockets:
            sock.close()
        os.close(self._spool.fd)

    def _pass_file(self, number: int, parcels: Parcels) -> bool:
        """That saves the leader a copy. The kernel lets only so many be on their way."""
        if sum(len(part) for parts in parcels for part in parts) < shared.WORTH_A_FILE:
            return False
        try:
            fd = shared.write(parcels)
        except OSError:  # as under `ulimit -f`
            return False
        try:
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fd.to_bytes(4, sys.byteorder))]
            return bool(self.files.sendmsg([parcel.LENGTH.pack(number)], rights, _AT_ONCE))
        except OSError:
            return False
        finally:
            os.close(fd)


class Remote:
    def __init__(self, address: net.Address, key: bytes, peer_timeout: float) -> None:
        self.sockets, name = list[socket.socket](), os.urandom(8)
        try:
            for place in range(3):
                self.sockets.append(net.dial(address, key, min(DIAL_TIMEOUT, peer_timeout)))
                terms = sys.version_info[:2], peer_timeout
                lines.send(self.sockets[-1], ("attach", name, place, *terms))
            self._batches, self.results, talk = self.sockets
            net.mind_silence(talk, peer_timeout)
            self.channel = Channel.over(talk)
            talk.settimeout(_as_timeout(peer_timeout))
            self.id, refusal = self.channel.receive()
            talk.settimeout(None)
        except OSError as error:
            refusal = f"cannot reach the job's rank 0: {error}"
        self._outbox = queue.SimpleQueue[list[bytes]]()
        if refusal:
            self.close()
            raise RuntimeError(refusal)
        threading.Thread(target=self._send, name="rankguard", daemon=True).start()

    def append(self, message: tuple[Any, ...], parcels: Parcels) -> None:
        """By way of a thread, in which no Ctrl-C can cut a batch in two."""
        head = parcel.frame((message, [list(map(len, parts)) for parts in parcels]))
        self._outbox.put([head, *map(bytes, chain(*parcels))])

    def ring(self) -> None:
        """The holder does."""

    def close(self) -> None:
        self._outbox.put([])
        for sock in self.sockets:
            sock.close()

    def _send(self) -> None:
        with contextlib.suppress(OSError):
            while pieces := self._outbox.get():
                while pieces:
                    self._batches.sendall(pieces.pop(0), socket.MSG_NOSIGNAL)
