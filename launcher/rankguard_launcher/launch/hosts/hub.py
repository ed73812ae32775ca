"""The hub of a job with one command on each host. Those commands are its launcher."""

import itertools
import os
import socket
from functools import partial

from rankguard._wire import net
from rankguard_launcher.drivers.hub.hub import Hub
from rankguard_launcher.launch.endpoint import Listener
from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import HERE
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.run import regrouping, stages
from rankguard_launcher.rules.run.membership import OWN, Membership
from rankguard_launcher.rules.run.state import Form
from rankguard_launcher.sinks import summary
from rankguard_launcher.sites import keys, tickets
from rankguard_launcher.system.link import Link
from rankguard_launcher.system.loop import Alarm
from rankguard_launcher.system.runtime import Main

_LAUNCHER = "a host's supervisors"
_HOSTS_LEAVE_WAIT = 2.0
_FOR_HOSTS = (p.Paused, p.FreezeStep, p.VerdictSoFar, p.RestartInPlace)  # and for their agents


class HostsHub(Hub):
    def __init__(
        self,
        runtime: Main,
        settings: Settings,
        command: list[str],
        own: p.HostJoined,
        listener: Listener | None,
        secret: bytes,
        hosts_may_return: bool,
    ) -> None:
        """A job of one host has no listener."""
        form = Form(f"{net.machine()}/{own.host}", None, _LAUNCHER)
        form = form.replace(nodes=settings.nnodes, hosts_may_return=hosts_may_return)
        super().__init__(runtime, settings, command, form)
        runtime.notes.add(patience=settings.term_grace)
        self._listener, self._secret, self._nonce = listener, secret, ""
        self._swept: list[str] | None = None  # what KILL did not end on our own host
        self._membership = Membership(settings, own, self.record.id, self.loop.now)
        self._ping = Alarm(self.loop, self._update_members)
        self._callers: dict[int, Link] = {}
        self._numbers = itertools.count(OWN + 1)
        self._running: set[int] = set()
        self.own_socket, ours = socket.socketpair()  # our own host is a host like the others
        self._accept(ours, OWN)
        self._update_members()
        if listener:
            listener.serve(self._accept)
            self._take_subcommands()

    async def serve(self) -> int:
        code = await super().serve()
        if self._listener:
            self._listener.close()
        leave = p.JobOver(code, summary.summary(self.run.attempt.verdict()))
        for caller in self._membership.taken.keys() - {OWN}:
            self._tell(caller, leave)
        await self.loop.until(lambda: len(self._membership.taken) == 1, _HOSTS_LEAVE_WAIT)
        self._tell(OWN, leave)
        return code

    def fresh_key(self) -> bytes:
        """The other hosts work it out too, so it never crosses the network."""
        self._nonce = os.urandom(16).hex()
        return keys.derive(self._secret, self._nonce)

    async def launch(self) -> None:
        plan, first = self.run.hosts.plan, 0
        callers = {member.name: caller for caller, member in self._membership.taken.items()}
        self.links.carries_input = True
        if not plan or dict(plan).keys() - callers.keys():
            self._call_off("a host left as the attempt began" if plan else "")
            self.post(stages.LauncherGone())
            return
        if self._listener:
            self._listener.lend_port()
        address, size = dict(tickets.read(self.links.ticket)[0]), sum(dict(plan).values())
        self._running = {callers[name] for name, _ in plan}
        for name, count in plan:
            self._membership.taken[callers[name]].is_idle = False
            self._tell(callers[name], p.Launch(address, self._nonce, name, first, count, size))
            first += count
        self._update_members()

    async def sweep(self, is_whole: bool, grace: float) -> list[str]:
        self._swept = None
        for caller, member in self._membership.taken.items():
            if caller == OWN or not member.is_idle:
                self._tell(caller, p.Sweep(is_whole, grace))
        await self.loop.until(lambda: self._swept is not None)
        if self._listener:
            self._listener.reopen()
        return self._swept or []

    def _take_subcommands(self) -> None:
        """Until the first launch has a ticket of its own."""

        def answer(link: Link, data: list[object]) -> None:
            if isinstance(message := p.decode(data), p.Query):
                link.send({"stage": "waiting for its hosts", "ranks": []})
            else:
                self._answer(link, message)

        def accept(sock: socket.socket) -> None:
            link = Link(self.loop, sock)
            link.on_message = partial(answer, link)

        listener = Listener(self.loop, os.urandom(32), self.settings.interface)
        listener.serve(accept)
        self.record.publish_ticket(tickets.issue(listener.address, listener.secret))

    def _send(self, rank: int, order: p.Message) -> None:
        super()._send(rank, order)
        for caller in self._callers if isinstance(order, _FOR_HOSTS) else ():
            self._tell(caller, order)

    def _accept(self, sock: socket.socket, caller: int | None = None) -> None:
        caller = next(self._numbers) if caller is None else caller
        self._callers[caller] = link = Link(self.loop, sock)
        link.on_message = lambda data: self._hear(caller, p.decode(data))
        if caller != OWN:
            link.on_close = partial(self._lose, caller)

    def _hear(self, caller: int, message: p.Message) -> None:
        self._membership.hear(self.loop.now, caller)
        match message:
            case p.HostJoined() if (
                self.run.is_told_to_stop
            ):  # it is for the next job, and calls again
                self._lose(caller)
            case p.HostJoined():
                self._membership.arrive(self.loop.now, caller, message)
            case p.RanksExited(code):
                self._exited(caller, code)
            case p.HostSwept(left):
                self._swept = list(left) if caller == OWN else self._swept
                self._running.discard(caller)
                self._membership.taken[caller].is_idle = True
        self.loop.soon(self._update_members)

    def _update_members(self) -> None:
        for caller, order in self._membership.step(self.loop.now, regrouping.at_work(self.run)):
            if caller == HERE:
                self.post(order)
                continue
            self._tell(caller, order)
            if isinstance(order, p.HangUp):
                self._lose(caller)
        self._ping.set(self._membership.ping_at)

    def _tell(self, caller: int, order: p.Message) -> None:
        if caller in self._callers:
            self._callers[caller].send(p.encode(order))

    def _lose(self, caller: int) -> None:
        member = self._membership.taken.get(caller)
        self._membership.vacate(caller)
        if caller in self._callers:
            self._callers.pop(caller).close()
        if caller in self._running and not self.run.attempt.roster.all_joined:
            self._call_off(f"{member.name if member else 'a host'} was lost as the attempt began")
        self._exited(caller, codes.LOST)
        self.loop.soon(self._update_members)

    def _call_off(self, why: str) -> None:
        if why:
            self.post(p.Failed(v.NODE_LOST, codes.LOST, why))
        self.post(p.LauncherExited(_LAUNCHER, codes.LOST))

    def _exited(self, caller: int, code: int) -> None:
        if caller not in self._running:
            return
        self._running.remove(caller)
        if not self._running or not self.run.attempt.roster.all_joined:
            self.post(p.LauncherExited(_LAUNCHER, code))
        if not self._running:
            self.post(stages.LauncherGone())
