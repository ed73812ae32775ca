"""The task of a job with --hold. It lets clients attach, and stands in for those on other hosts."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from rankguard._client import connection
from rankguard._client.transport import Local
from rankguard._errors import WorldLost
from rankguard._process.progress import should_stop
from rankguard._wire import job, lines, net, parcel
from rankguard._wire.channel import Channel

_LOOK_EVERY = 0.5  # for a stop notice


def main() -> None:
    key = os.urandom(32)
    gate = net.Gate(key, sys.argv[1] or None)
    should_stop()
    try:
        connection.of_task().submit((int, (), {}), set()).result()  # so the ranks are ready
    except WorldLost:
        sys.exit(1)
    supervisor = Local().channel
    ticket = {"address": gate.address, "key": key.hex(), "at": (job.address, job.token)}
    supervisor.send("held", ticket | {"size": job.size(), "job": os.environ["RANKGUARD_JOB_ID"]})
    _start(_await_loss, supervisor)
    callers: dict[bytes, dict[int, socket.socket]] = defaultdict(dict)
    while not should_stop():
        for sock in gate.admit(_LOOK_EVERY):
            _start(_greet, sock, callers)


def _start(work: Callable[..., object], *arguments: object) -> None:
    def run() -> None:
        with contextlib.suppress(OSError):  # a client may leave at any time
            work(*arguments)

    threading.Thread(target=run, daemon=True).start()


def _await_loss(supervisor: Channel) -> None:
    while supervisor.receive()[0] != "lost":
        pass
    os._exit(1)


def _greet(sock: socket.socket, callers: dict[bytes, dict[int, socket.socket]]) -> None:
    match lines.receive(sock):
        case ("end",):
            os._exit(0)
        case ("attach", name, place, version, peer_timeout):
            callers[name][place] = sock
            if len(callers[name]) == 3 and (sockets := callers.pop(name, None)):
                with sockets[0] as batches, sockets[1] as results, sockets[2] as talk:
                    net.mind_silence(batches, peer_timeout)
                    _stand_in(batches, results, Channel.over(talk), version)


def _stand_in(batches: socket.socket, results: socket.socket, talk: Channel, version: Any) -> None:
    try:
        way = Local((job.address, job.token), version)
    except RuntimeError as error:
        talk.send(0, str(error))
        return
    try:
        talk.send(way.id, None)
        for source, sink in (talk, way.channel), (way.channel, talk):
            _start(_pass_messages, source, sink)
        _start(_pass_bytes, way.results, results)
        while True:
            message, sizes = lines.receive(batches)
            parcels = list(map(parcel.allocate, sizes))
            for part in (part for parts in parcels for part in parts):
                lines.fill(batches, part)
            way.append(message, parcels)
            way.ring()
            parcels = []
    finally:
        for sock in (*way.sockets, talk.socket):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        way.close()


def _pass_messages(source: Channel, sink: Channel) -> None:
    while True:
        sink.send(*source.receive())


def _pass_bytes(source: socket.socket, sink: socket.socket) -> None:
    while data := source.recv(1 << 20):
        sink.sendall(data, socket.MSG_NOSIGNAL)
