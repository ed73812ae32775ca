"""Drives rules/host.py: one host's command, which starts that host's ranks when the hub says so."""

import os
import socket
from functools import partial
from typing import Any

from rankguard_launcher.drivers import ending
from rankguard_launcher.drivers.steps import Steps
from rankguard_launcher.launch import here
from rankguard_launcher.launch.endpoint import Listener
from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HERE, HUB
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules import host
from rankguard_launcher.rules.table import Messages
from rankguard_launcher.sites import keys, placement, tickets
from rankguard_launcher.system import guard
from rankguard_launcher.system.link import Link
from rankguard_launcher.system.runtime import Main


class HostDriver:
    def __init__(self, runtime: Main, settings: Settings, command: list[str]) -> None:
        self._runtime, self._loop = runtime, runtime.loop
        self.rules = host.Host(settings, self._loop.now)
        self.secret = os.urandom(32)
        self.endpoint: Listener | None = None  # if it is on this host
        self.copy: dict[str, Any] = {}  # of the record, and of what else the next hub needs
        self._own = {"command": command, "settings": vars(settings)}
        self._timeout = settings.startup_timeout
        self._parents: list[int] = []
        self._code = 0  # the highest of theirs
        self._steps = Steps(self._loop, self._step, HERE)
        self.post = self._steps.post

    async def attend(self, sock: socket.socket, arrival: p.HostJoined | None) -> host.Done:
        """With no arrival, the hub is in this process. It returns once no rank runs here."""
        rules = self.rules
        rules.connect(self._loop.now, has_hub=not arrival)
        self._link = Link(self._loop, sock)
        self._link.on_message = lambda data: self.post(p.decode(data), HUB)
        self._link.on_close = lambda: self.post(host.Disconnected())
        if arrival:
            self._link.send(p.encode(arrival))
            self._runtime.listen(self.post)
        self._steps.wake_at(rules.deadline)
        await self._loop.until(lambda: isinstance(rules.stage, host.Done))
        self._runtime.listen(self._runtime.unheard.append)
        assert isinstance(rules.stage, host.Done)
        return rules.stage

    def _step(self, events: Messages) -> float:
        for party, order in self.rules.step(self._loop.now, events):
            self._link.send(p.encode(order)) if party == HUB else self._do(order)
        return self.rules.deadline

    def _do(self, order: p.Message) -> None:
        match order:
            case p.Launch():
                self._launch(order)
            case host.SignalRanks(signum, by_slurm=True):
                self._runtime.signals.unless_slurm_delivers(signum, partial(self._signal, order))
            case host.SignalRanks():
                self._signal(order)
            case host.AllowTime(seconds):
                self._runtime.notes.add(patience=seconds)
            case p.Paused(paused):
                self._loop.paused = paused
            case p.Sweep():
                self._loop.start(self._sweep(order))
            case p.CheckSpare():
                self._loop.start(self._check_hardware())
            case p.RecordCopy(parts):
                self.copy |= parts
            case p.Say(words):
                self._runtime.say(words)
            case p.HangUp():
                self._link.close()

    def _launch(self, order: p.Launch) -> None:
        key = keys.derive(self.secret, order.nonce)
        environ = placement.without_world(os.environ, "openmpi", "pmi")
        environ |= dict.fromkeys(
            tickets.VARIABLES, tickets.issue(order.address, key, self._timeout)
        )
        self._code = 0
        if self.endpoint:
            self.endpoint.lend_port()
        for rank in range(order.first, order.first + order.count):
            place = placement.Place(rank, order.size, "", order.host, order.count)
            try:
                pid = here.start_parent(self._runtime, environ, place, self._exited, self._own)
            except OSError as error:
                self._runtime.say(str(guard.cannot_fork(error)))
                self._parents.clear()
                self.post(p.RanksExited(codes.CANNOT_START))
                break
            self._parents.append(pid)
        self._loop.start(self._await_all_gone())

    async def _await_all_gone(self) -> None:
        await self._loop.until(lambda: self._runtime.children.are_gone)
        self.post(host.AllGone())

    def _exited(self, status: int) -> None:
        self._code = max(self._code, status if status >= 0 else codes.LOST)
        if self._parents and not any(map(self._runtime.children.awaits, self._parents)):
            self._parents.clear()
            self._loop.soon(lambda: self.post(p.RanksExited(self._code)))  # once all codes are in

    def _signal(self, order: host.SignalRanks) -> None:
        running = list(filter(self._runtime.children.awaits, self._parents))
        for pid in running[: 1 if order.only_one else None]:
            os.kill(pid, order.signum)

    async def _check_hardware(self) -> None:
        from rankguard_launcher.launch import host_check

        is_wanted = self.rules.settings.watch_hardware
        self.post(p.SpareChecked(await host_check.of_hardware(self._runtime) if is_wanted else ""))

    async def _sweep(self, order: p.Sweep) -> None:
        left = await ending.sweep(self._runtime, order)
        if self.endpoint:
            self.endpoint.reopen()
        self.post(p.HostSwept(tuple(left)))
