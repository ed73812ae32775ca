"""A host's agent: the one connection between that host's supervisors and a hub elsewhere.

The first supervisor to come starts it. It exits when the hub or its last supervisor has gone.
"""

import contextlib
import hmac
import os
import socket
from functools import partial
from typing import NoReturn

from rankguard._wire import peer
from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.rules.agent import Agent
from rankguard_launcher.sites import tickets
from rankguard_launcher.system import forks
from rankguard_launcher.system.guard import Guard
from rankguard_launcher.system.link import Link, line
from rankguard_launcher.system.loop import Alarm, Loop

_HELLO = b"\n"
_FLUSH_WAIT = 1.0


def dial(guard: Guard, ticket: str, timeout: float) -> socket.socket | None:
    """None if another user has taken the agent's name."""
    key = tickets.read(ticket)[1]
    name = "\0rankguard-" + hmac.digest(key, b"agent %d" % p.VERSION, "sha256").hex()[:24]
    with socket.socket(socket.AF_UNIX) as listener:
        with contextlib.suppress(OSError):  # another was first
            listener.bind(name)
        if listener.getsockname():
            listener.listen(socket.SOMAXCONN)
            with tickets.dial(ticket, timeout) as hub:
                guard.adopt(partial(_serve, listener, hub), [listener.fileno(), hub.fileno()])
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(timeout)
        if sock.connect_ex(name):
            raise ConnectionResetError(0, "this host's agent is not up")
        if not peer.is_us(sock):
            return None
        if sock.recv(1) != _HELLO:
            raise ConnectionResetError(0, "this host's agent has left")
        return sock.dup()


def _serve(listener: socket.socket, hub: socket.socket) -> NoReturn:
    forks.retitle("agent")
    loop = Loop()
    loop.start(_Relay(loop, listener, hub).serve())
    loop.run()


class _Relay:
    def __init__(self, loop: Loop, listener: socket.socket, hub: socket.socket) -> None:
        self._loop, self._listener, self._rules = loop, listener, Agent()
        self._callers: set[Link] = set()
        self._ranks: dict[int, Link] = {}
        self._alarm = Alarm(loop, self._pass_up)
        self._hub = Link(loop, hub)
        self._hub.on_message = self._pass_down
        listener.setblocking(False)
        loop.watch(listener.fileno(), self._accept)

    async def serve(self) -> NoReturn:
        loop, hub = self._loop, self._hub
        await loop.until(lambda: self._callers, p.WELCOME_WAIT)
        await loop.until(lambda: hub.closed or not self._callers)
        self._pass_up()
        self._pass_down(p.encode(p.HangUp()))
        await loop.until(lambda: all(k.flushed for k in (hub, *self._callers)), _FLUSH_WAIT)
        os._exit(0)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            sock, _ = self._listener.accept()
            if not peer.is_us(sock):
                sock.close()
                return
            link = Link(self._loop, sock)
            self._callers.add(link)
            link.on_message = lambda data: self._greet(link, p.decode(data))
            link.on_close = lambda: self._callers.remove(link)
            link.write(_HELLO)

    def _greet(self, link: Link, member: p.Message) -> None:
        assert isinstance(member, p.Joined)
        rank = member.rank
        self._hear(rank, member)
        if rank in self._ranks:  # the hub says why
            link.on_message = lambda _: None
            link.send(p.encode(p.Exit(codes.CANNOT_START)))
            return
        self._ranks[rank] = link
        link.on_message = lambda data: self._hear(rank, p.decode(data))
        link.on_close = lambda: self._lose(rank)

    def _lose(self, rank: int) -> None:
        self._callers.remove(self._ranks.pop(rank))
        self._hear(rank, p.Lost("its supervisor died"))

    def _hear(self, rank: int, event: p.Message) -> None:
        self._rules.hear(self._loop.now, rank, event, len(self._ranks))
        self._alarm.set(self._rules.deadline)

    def _pass_up(self) -> None:
        said = (p.From(ranks, p.encode(event)) for event, ranks in self._rules.take())
        if data := b"".join(line(p.encode(message)) for message in said):
            self._hub.write(data)

    def _pass_down(self, data: list[object]) -> None:
        order = p.decode(data)
        if not isinstance(order, p.To):
            for link in self._ranks.values():
                link.send(data)
        elif order.rank in self._ranks:
            self._ranks[order.rank].send(order.order)
