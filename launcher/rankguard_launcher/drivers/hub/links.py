"""The hub's connections in one attempt: to agents, and to subcommands."""

import os
import socket
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from rankguard._wire import net
from rankguard_launcher import __version__
from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import HUB
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.sites import tickets
from rankguard_launcher.system import pump
from rankguard_launcher.system.link import Link, json_line
from rankguard_launcher.system.loop import Loop

_SPARE_DESCRIPTORS = 40
_SAME = "Install one release on every host, and in every container."


class Links:
    def __init__(
        self,
        loop: Loop,
        settings: Settings,
        key: bytes,
        welcome: dict[str, Any],
        post: Callable[[p.Message, int], object],
        on_command: Callable[[Link, p.Message], object],
    ) -> None:
        """`welcome` is what every rank is told on joining."""
        self.shares_output = False  # ranks get our own output streams
        self.carries_input = bool(settings.stdin_rank)  # in the launcher's place
        self._gives_eof = bool(settings.server) and os.isatty(0)  # as TensorRT-LLM's script does
        self.by_rank: dict[int, Link] = {}
        self._loop, self._welcome, self._stdin_rank = loop, welcome, settings.stdin_rank or 0
        self._post, self._on_command = post, on_command
        self._gate = net.Gate(key, settings.interface)
        self.ticket = tickets.issue(self._gate.address, key, settings.startup_timeout)
        self._ranks: dict[Link, set[int]] = {}
        self._unknown: set[Link] = set()  # that have said nothing, as an agent with no rank
        self._joined: set[int] = set()
        self._exit: p.Exit | None = None
        self._outbox: dict[Link, list[bytes]] = defaultdict(list)
        loop.watch(self._gate.fileno(), lambda: list(map(self.accept, self._gate.admit())))

    @property
    def flushed(self) -> bool:
        return all(link.flushed for link in self._ranks)

    def are_acknowledged(self) -> bool:
        """A stopped process's kernel still takes what we send. A host that is cut off does not."""
        for link in self._ranks:
            if link.socket.family != socket.AF_UNIX:
                info = link.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 4)
                if info[2] or info[3] > 1:  # unanswered retransmissions, and window probes
                    return False
        return True

    def accept(self, sock: socket.socket) -> None:
        """Take a connection that has proved itself."""
        link = Link(self._loop, sock)
        self._unknown.add(link)
        link.on_message = lambda data: self._hear(link, p.decode(data))
        link.on_close = lambda: self._lose(link)

    def send(self, rank: int, order: p.Message) -> None:
        """To one rank, or with HUB to all. It goes out at `flush`."""
        if rank == HUB:
            self._exit = order if isinstance(order, p.Exit) else self._exit
            data = json_line(p.encode(order))
            for link in self._ranks:
                self._outbox[link].append(data)
        elif rank in self.by_rank:
            self._outbox[self.by_rank[rank]].append(_to(rank, order))

    def flush(self) -> None:
        for link, lines in self._outbox.items():
            link.write(b"".join(lines))
        self._outbox.clear()

    def hang_up(self, rank: int) -> None:
        self.send(rank, p.HangUp(is_on_purpose=True))
        if link := self.by_rank.pop(rank, None):
            self._ranks[link].remove(rank)
            if not self._ranks[link]:
                link.write(b"".join(self._outbox.pop(link)))
                self._forget(link)

    def hang_up_on_all(self) -> None:
        self.flush()
        for link in [*self._ranks, *self._unknown]:
            self._forget(link)

    def close(self) -> None:
        self._loop.forget(self._gate.fileno())
        self._gate.close()

    def address_of_rank_0(self, is_here: bool) -> str:
        """Taken from a connection between hosts, so it is known to work."""
        ours = (net.ip_of(link.socket.getsockname()) for link in self._ranks)
        if is_here and (ip := next(filter(None, ours), "")):
            return ip
        try:
            return net.ip_of(self.by_rank[0].socket.getpeername())
        except (KeyError, OSError):  # it has hung up, which we are about to hear
            return ""

    def _hear(self, link: Link, message: p.Message) -> None:
        self._unknown.discard(link)
        if isinstance(message, p.From):
            self._hear_from(link, message.ranks, p.decode(message.event))
        elif isinstance(message, p.Joined):  # from a release whose ranks have no agent
            self._fail_mismatch(message)
            link.send(p.encode(p.Exit(codes.CANNOT_START)))
        elif isinstance(message, p.Feed):
            sock = link.socket.dup()
            link.close()
            sock.setblocking(True)
            pump.start(os.dup(0), sock.detach())
        else:
            self._on_command(link, message)

    def _hear_from(self, link: Link, ranks: list[int], event: p.Message) -> None:
        if isinstance(event, p.Joined):
            self._greet(link, event)
            return
        is_gone = isinstance(event, p.Lost) and not event.reachable
        for rank in ranks:
            if self.by_rank.get(rank) is link:
                self._post(event, rank)
                if is_gone:
                    self._ranks[self.by_rank.pop(rank)].remove(rank)

    def _greet(self, link: Link, member: p.Joined) -> None:
        rank = member.rank
        if self._exit:
            link.write(_to(rank, self._exit))
        elif member.version != p.VERSION:
            self._fail_mismatch(member)
            link.write(_to(rank, p.Exit(codes.CANNOT_START)))
        elif rank in self._joined:
            self._fail(f"two processes are rank {rank}")
            if self.by_rank.get(rank) is not link:  # or their agent has turned the second away
                link.write(_to(rank, p.Exit(codes.CANNOT_START)))
        else:
            self._enrol(link, member)

    def _fail_mismatch(self, member: p.Joined) -> None:
        mismatch = p.mismatch(member.release, __version__)
        self._fail(f"rank {member.rank} on {member.host}: {mismatch}", _SAME)

    def _fail(self, why: str, hint: str = "") -> None:
        self._post(p.Failed(v.SETUP_FAILED, codes.CANNOT_START, why, "", hint), HUB)

    def _enrol(self, link: Link, member: p.Joined) -> None:
        rank = member.rank
        self._joined.add(rank)
        self._ranks.setdefault(link, set()).add(rank)
        self.by_rank[rank] = link
        streams, feed = {1: 1, 2: 2} if self.shares_output else {}, ""
        if self.carries_input and rank == self._stdin_rank:
            if link.socket.family == socket.AF_UNIX:
                streams[0] = 0
            elif not self._gives_eof:
                feed = self.ticket
        welcome = p.Welcome(self._welcome, tuple(streams), feed)
        link.write(_to(rank, welcome), list(map(os.dup, streams.values())))
        self._post(member, rank)
        if len(self._joined) == 1:
            self._check_room(member)

    def _check_room(self, member: p.Joined) -> None:
        """One connection for each host."""
        most = os.sysconf("SC_OPEN_MAX")
        needed = member.size // member.ranks_here + _SPARE_DESCRIPTORS
        if needed > most:
            why = f"{member.size} ranks need {needed} open files here, and the limit is {most}"
            self._fail(why, "Raise it: ulimit -Hn.")

    def _lose(self, link: Link) -> None:
        why = "the rankguard process on its host " + ("has exited" if self._exit else "died")
        for rank in sorted(self._ranks.get(link, ())):
            self._post(p.Lost(why, alone=not self._exit), rank)
        self._forget(link)

    def _forget(self, link: Link) -> None:
        for rank in self._ranks.pop(link, ()):
            del self.by_rank[rank]
        self._unknown.discard(link)
        link.close()


def _to(rank: int, order: p.Message) -> bytes:
    return json_line(p.encode(p.To(rank, p.encode(order))))
