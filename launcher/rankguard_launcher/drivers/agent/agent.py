"""A host's agent: it takes in the thin parents of the host's ranks, and speaks for them to the hub.

It never imports MPI and never runs user code, so it answers whatever state a rank is in. It takes
no notice of signals. Those count when they come to a thin parent, which is also what guards it.
"""

import contextlib
import os
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn

from rankguard._wire import peer
from rankguard_launcher.drivers.agent.supervisor import Supervisor
from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HUB
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.rules.agent import Reports
from rankguard_launcher.sites import placement, pmi, tickets
from rankguard_launcher.system import forks, shm
from rankguard_launcher.system.link import Link, json_line
from rankguard_launcher.system.loop import Alarm
from rankguard_launcher.system.parent_link import Parent
from rankguard_launcher.system.runtime import FLUSH_WAIT, Main

_SPARE_FILES, _FILES_OF_A_RANK = 64, 32
_HUB_FLUSH_WAIT = 1.0


class Agent:
    """A subclass in launch/ says how it finds the hub."""

    def __init__(self, listener: int, is_of_a_task: bool) -> None:
        forks.retitle("agent")
        if is_of_a_task:
            _leave_task()
        self.runtime = Main(heeds_signals=False)
        self.loop = self.runtime.loop
        self.supervisors: list[Supervisor] = []
        self.has_hub = False  # in this very process
        self._listener = socket.socket(fileno=listener)
        self._parents: list[Parent] = []
        self._by_rank: dict[int, Supervisor] = {}
        self._of_plugins: dict[str, Any] = {}
        self._hub: Link | None = None
        self.refusal: Refusal | None = None
        self._reports, self._alarm = Reports(), Alarm(self.loop, self._send_reports)
        self._barriers = [os.pipe(), os.pipe()]  # see takeover.py
        self._listener.setblocking(False)
        self._listener.set_inheritable(False)
        self.loop.watch(listener, self._accept)

    @property
    def is_connected(self) -> bool:
        return bool(self._hub)

    def arrive(self, supervisor: Supervisor) -> None:
        """For each rank. Sooner or later, `connect` must follow, or a `refusal`."""
        raise NotImplementedError

    async def before_leaving(self, code: int) -> None:
        """The ranks are done, and have yet to take leave of their launcher."""

    def run(self) -> NoReturn:
        self.runtime.run(lambda _: self._serve())

    def connect(self, sock: socket.socket) -> None:
        self._hub = Link(self.loop, sock)
        self._hub.on_message = lambda data: self._pass_down(p.decode(data))
        self._hub.on_close = lambda: self._pass_down(p.HangUp())
        for supervisor in () if self.refusal else self.supervisors:
            self._introduce(supervisor)

    async def look_for_hub(self, find: Callable[[], Awaitable[socket.socket]]) -> None:
        try:
            self.connect(await find())
        except Refusal as refusal:
            self.refusal = refusal

    def take_environment(self, parent: Parent) -> None:
        """So that we find programs as the rank would."""
        os.environ.clear()
        os.environ.update(parent.environ)
        for name in (*tickets.VARIABLES, "PMI_FD"):
            os.environ.pop(name, None)

    async def _serve(self) -> int:
        await self.loop.until(self._is_over)
        self._stop_listening()
        for parent in self._parents:
            if not parent.has_greeted:
                parent.link.close()
        code = self.refusal.code if self.refusal else 0
        if self.refusal and str(self.refusal):
            next((one.parent for one in self.supervisors), self.runtime).say(str(self.refusal))
        for supervisor in self.supervisors:
            await supervisor.finish()
        self._send_reports()
        await self.loop.until(lambda: not self._hub or self._hub.flushed, _HUB_FLUSH_WAIT)
        await self.before_leaving(code)
        await self.runtime.flush()
        parents, flushed_by = [one.parent for one in self.supervisors], self.loop.now + FLUSH_WAIT
        for supervisor in self.supervisors:
            await supervisor.parent.stderr.finish(flushed_by - self.loop.now)
            await supervisor.take_leave()
        # All at once, since a launcher may answer one exit by killing the other tasks.
        for supervisor in self.supervisors:
            supervisor.parent.exit(supervisor.code(code))
        await self.loop.until(lambda: all(one.link.flushed for one in parents), FLUSH_WAIT)
        os.closerange(0, os.sysconf("SC_OPEN_MAX"))  # exit would first free our memory
        return 0

    def _is_over(self) -> bool:
        if self.refusal or self.supervisors:
            return bool(self.refusal) or all(one.is_done for one in self.supervisors)
        if self._hub:  # a launcher's tasks may yet come
            return self._hub.closed
        return bool(self._parents) and all(one.link.closed for one in self._parents)

    # Thin parents

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            sock, _ = self._listener.accept()
            if not peer.is_us(sock):
                sock.close()
                return
            self._parents.append(Parent(self.runtime, sock, self._greet))
        count = sum(not parent.link.closed for parent in self._parents)
        if (count + 1) * _FILES_OF_A_RANK + _SPARE_FILES > os.sysconf("SC_OPEN_MAX"):
            self._stop_listening()  # so the next task starts another agent

    def _stop_listening(self) -> None:
        self.loop.forget(self._listener.fileno())
        self._listener.close()

    def _greet(self, parent: Parent) -> None:
        details: dict[str, Any] = parent.details
        if not self.supervisors:
            self.take_environment(parent)
        with contextlib.suppress(OSError):  # or we would share one rank's core
            os.sched_setaffinity(0, os.sched_getaffinity(0) | os.sched_getaffinity(parent.pid))
        for barrier in self._barriers:
            parent.keep("barrier", *barrier)
        parent.notes.add(shared_memory_before=list(shm.BEFORE))
        try:
            given = details.get("place")
            place = placement.Place(*given) if given else None
            place = place or placement.launched(parent.environ, details["size"])
        except Refusal as refusal:
            place, self.refusal = placement.Place(), self.refusal or refusal
        self.supervisors.append(supervisor := Supervisor(parent, place, self._of_plugins))
        parent.listen(partial(self._keep_for_later, parent))
        if self.refusal:
            return
        if self._hub:
            self._introduce(supervisor)
        self.arrive(supervisor)

    def _keep_for_later(self, parent: Parent, event: p.Message) -> None:
        """A signal also ends our own search for the hub."""
        parent.unheard.append(event)
        self.runtime.unheard.append(event)

    # The hub

    def _introduce(self, supervisor: Supervisor) -> None:
        assert self._hub
        rank = supervisor.place.rank
        supervisor.start(self.has_hub, partial(self._report, supervisor))
        if rank in self._by_rank:  # the hub says why
            supervisor.post(p.Exit(codes.CANNOT_START), HUB)
        elif self._hub.closed:
            supervisor.post(p.HangUp(), HUB)
        self._by_rank.setdefault(rank, supervisor)

    def _report(self, supervisor: Supervisor, event: p.Message) -> None:
        rank = supervisor.place.rank
        if isinstance(event, p.Joined) or self._by_rank.get(rank) is supervisor:
            is_near = bool(self._hub and self._hub.socket.family == socket.AF_UNIX)
            self._reports.hear(self.loop.now, rank, event, 1 if is_near else len(self._by_rank))
            self._alarm.set(self._reports.deadline)

    def _send_reports(self) -> None:
        said = (p.From(ranks, p.encode(event)) for event, ranks in self._reports.take())
        if self._hub and (data := b"".join(json_line(p.encode(message)) for message in said)):
            self._hub.write(data)
        if self._hub and self.supervisors and all(one.has_hung_up for one in self.supervisors):
            self._hub.close()

    def _pass_down(self, order: p.Message) -> None:
        assert self._hub
        if not isinstance(order, p.To):
            for supervisor in self._by_rank.values():
                supervisor.post(order, HUB)
        elif order.rank in self._by_rank:
            supervisor = self._by_rank[order.rank]
            if isinstance(inner := p.decode(order.order), p.Welcome) and self._hub.fds:
                supervisor.take_streams({n: self._hub.fds.pop(0) for n in inner.streams})
            supervisor.post(inner, HUB)


def _leave_task() -> None:
    """Signals for the task must not reach us, and we get its streams with all the others'."""
    os.setsid()
    forks.discard(0)
    forks.discard(1)
    if (fd := pmi.own_descriptor()) is not None:
        forks.discard(fd)
