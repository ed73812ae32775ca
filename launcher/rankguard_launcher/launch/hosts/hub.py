"""The hub of a job with one command on each host. Those commands are its launcher."""

import itertools
import os
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from rankguard._wire import net
from rankguard_launcher.drivers.hub.hub import Hub
from rankguard_launcher.launch.endpoint import Endpoint, Listener
from rankguard_launcher.launch.hosts.host import HostDriver
from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import HERE
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.election import Election
from rankguard_launcher.rules.run import regrouping, stages, succession
from rankguard_launcher.rules.run.membership import OWN, Membership
from rankguard_launcher.rules.run.state import Form
from rankguard_launcher.rules.run.voters import Voters
from rankguard_launcher.rules.table import Messages
from rankguard_launcher.sinks import summary
from rankguard_launcher.sinks.timeline import epoch_of
from rankguard_launcher.sites import keys, tickets
from rankguard_launcher.system import background
from rankguard_launcher.system.link import Link, json_line
from rankguard_launcher.system.loop import Alarm
from rankguard_launcher.system.runtime import Main

_LAUNCHER = "the rankguard of a host"
_HOSTS_LEAVE_WAIT = 2.0
_CHECK_WAIT = 60.0  # longer than a host waits for its own GPUs
_CALL_ENDPOINT_EVERY, _CALL_WAIT = 0.5, 10.0
_FOR_HOSTS = (p.Paused, p.FreezeStep, p.VerdictSoFar, p.RestartInPlace)  # and for their agents


class HostsHub(Hub):
    def __init__(
        self,
        runtime: Main,
        settings: Settings,
        command: list[str],
        own: p.HostJoined,
        host: HostDriver,
        endpoint: Endpoint | None,
        election: Election | None,
    ) -> None:
        """`host` is our own, which is a host like the others. The first hub has no election."""
        form = Form(f"{net.machine()}/{own.host}", None, _LAUNCHER, host=own.host)
        form = form.replace(nodes=settings.nnodes, hosts_may_return=bool(endpoint))
        self._copy = dict(host.copy) if election else {}  # as the hosts have it
        super().__init__(runtime, settings, command, form, self._copy.get("record"))
        runtime.notes.add(patience=settings.term_grace)
        self.has_stepped_down, self.moved_to = False, None
        self._own, self._host, self._endpoint, self._election = own, host, endpoint, election
        self._nonce = ""
        self._swept: list[str] | None = None  # what KILL did not end on our own host
        self._problems: dict[int, str] = {}  # by caller: what its check has found
        voters = Voters(own.id, election.state, election.gone) if election else None
        self._membership = Membership(settings, own, self.record.id, self.loop.now, voters)
        self._ping = Alarm(self.loop, self._update_members)
        self._callers: dict[int, Link] = {}
        self._numbers = itertools.count(OWN + 1)
        self._running: set[int] = set()
        self.own_socket, ours = socket.socketpair()
        self._accept(Link(self.loop, ours), OWN)
        self._tell(OWN, p.HostAdmitted(vars(settings), self.record.id, own.host))
        self._listener = Listener(self.loop, os.urandom(32), settings.interface)
        self._take_subcommands()

    async def serve(self) -> int:
        if self._endpoint and not self._own.has_endpoint:
            self.loop.start(self._keep_calling(self._endpoint))
        code = await super().serve()
        self._listener.close()
        if self.has_stepped_down:
            return code
        if self._host.endpoint:
            self._host.endpoint.close()
        self._share_copy()
        leave = p.JobOver(code, summary.summary(self.run.attempt.verdict()))
        for caller in self._membership.taken.keys() - {OWN}:
            self._tell(caller, leave)
        await self.loop.until(lambda: len(self._membership.taken) == 1, _HOSTS_LEAVE_WAIT)
        self._tell(OWN, leave)
        return code

    def take_call(self, link: Link, message: p.Message) -> None:
        """With its first message."""
        if isinstance(message, p.JobMoved) and message.job == self._own.job:
            self.moved_to = message.address if not self.run.hosts.plan else None
            self.post(message)
        if isinstance(message, p.HostJoined) and not self.has_stepped_down:
            self._hear(self._accept(link, next(self._numbers)), message)
        else:
            link.close()

    async def prepare(self) -> None:
        if not (election := self._election):
            await super().prepare()
        else:
            self._resume(election)
        self._update_members()

    def fresh_key(self) -> bytes:
        """The other hosts work it out too, so it never crosses the network."""
        self._nonce = os.urandom(16).hex()
        return keys.derive(self._host.secret, self._nonce)

    async def launch(self) -> None:
        plan, first = self.run.hosts.plan, 0
        callers = {member.name: caller for caller, member in self._membership.taken.items()}
        self.links.carries_input = True
        if not plan or dict(plan).keys() - callers.keys():
            self._call_off("a host left as the attempt began" if plan else "")
            self.post(stages.LauncherGone())
            return
        address, size = dict(tickets.read(self.links.ticket)[0]), sum(dict(plan).values())
        self._running = {callers[name] for name, _ in plan}
        self._membership.launch(self._running)
        self._update_members()
        for name, count in plan:
            self._tell(callers[name], p.Launch(address, self._nonce, name, first, count, size))
            first += count

    async def sweep(self, order: p.Sweep) -> list[str]:
        self._swept = None
        for caller, member in self._membership.taken.items():
            if caller == OWN or not member.is_idle:
                self._tell(caller, order)
        await self.loop.until(lambda: self._swept is not None or self.has_stepped_down)
        return self._swept or []

    async def check_host(self, order: stages.CheckHost, is_called_off: Callable[[], object]) -> str:
        taken = self._membership.taken
        caller = next((number for number, one in taken.items() if one.name == order.host), -1)
        self._problems.pop(caller, None)
        self._tell(caller, p.CheckSpare())
        await self.loop.until(
            lambda: caller in self._problems or caller not in taken or is_called_off(), _CHECK_WAIT
        )
        return self._problems.pop(caller, "it did not answer")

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

        self._listener.serve(accept)
        self.record.publish_ticket(tickets.issue(self._listener.address, self._listener.secret))

    def _step(self, events: Messages) -> float:
        deadline = super()._step(events)
        if self.settings.hub_may_move:
            self._update_members()
        return deadline

    def _send(self, rank: int, order: p.Message) -> None:
        super()._send(rank, order)
        for caller in self._callers if isinstance(order, _FOR_HOSTS) else ():
            self._tell(caller, order)

    def _do(self, order: p.Message) -> None:
        match order:
            case stages.DismissHosts(names):
                self._membership.dismiss(names)
            case stages.StepDown(why, code):
                self._step_down(why, code)
            case _:
                super()._do(order)

    # From one hub to the next

    def _resume(self, election: Election) -> None:
        state, copy = election.state, self._copy
        for row, (note, variables, exported) in copy["plugins"].items():
            plugin = self.plugins[row]
            plugin.note, plugin.variables, plugin.exported = note, variables, exported
        self.job = self.describe_job(copy["job"]["attempt"])
        self.record.resume_attempt(copy.get("attempt", {}), self.job["attempt"])
        age = time.time() - epoch_of(copy["record"]["started_at"])
        is_gone, had_ranks = state.version[1] in election.gone, election.gone & {*state.at_work}
        self.post(stages.TookOver(state.run, age, copy["job"]["host"], is_gone, bool(had_ranks)))

    def _share_copy(self, with_progress: bool = False) -> None:
        if not self._membership.voters.state or not self.job:
            return
        others = self.plugins.items()
        parts: dict[str, Any] = {"job": self.job.copy(), "record": self.record.copy_for_hosts()}
        parts["plugins"] = {row: [one.note, one.variables, one.exported] for row, one in others}
        if with_progress:  # which changes all the time
            span = self.run.attempt.progress_span.span
            parts["attempt"] = self.record.attempt_so_far(self.job["attempt"], span or ())
        changes = {name: part for name, part in parts.items() if part != self._copy.get(name)}
        self._copy |= changes
        for caller in self._membership.taken if changes else ():
            self._tell(caller, p.RecordCopy(changes))

    def _step_down(self, why: str, code: int | None) -> None:
        """To close a connection with no word says that this host is gone for good."""
        self._update_members(is_last=True)
        self.has_stepped_down = True
        self.close()
        if why and code is None:
            self.runtime.say(why)
        self.runtime.listen(self._host.post)
        for caller in list(self._callers):
            if self.moved_to:
                self._tell(caller, p.JobMoved(self._own.job, self.moved_to))
            elif code is None or caller == OWN:
                self._tell(caller, p.HangUp() if code is None else p.JobOver(code, why))
            self._callers.pop(caller).finish()

    async def _keep_calling(self, endpoint: Endpoint) -> None:
        """A new command there would otherwise start a second job, and draw new hosts to that."""
        line = json_line(p.encode(p.JobMoved(self._own.job, self._own.address)))
        while not isinstance(self.run.stage, stages.Done):
            is_ours = any(one.host.has_endpoint for one in self._membership.taken.values())
            if not (is_ours or self.run.is_told_to_stop):
                await background.attempt(self.loop, partial(endpoint.tell, line), _CALL_WAIT)
            await self.loop.sleep(_CALL_ENDPOINT_EVERY)

    # The hosts

    def _accept(self, link: Link, caller: int) -> int:
        self._callers[caller] = link
        link.on_message = lambda data: self._hear(caller, p.decode(data))
        if caller != OWN:
            link.on_close = partial(self._lose, caller)
        return caller

    def _hear(self, caller: int, message: p.Message) -> None:
        self._membership.hear(self.loop.now, caller, message)
        match message:
            case p.HostJoined(returns_to="") if self.run.is_told_to_stop:
                self._lose(caller)  # it is for the next job, and calls again
            case p.HostJoined():
                self._membership.arrive(self.loop.now, caller, message)
            case p.RanksExited(code):
                self._exited(caller, code)
            case p.SpareChecked(problem):
                self._problems[caller] = problem
            case p.HostSwept(left):
                self._swept = list(left) if caller == OWN else self._swept
                self._running.discard(caller)
        self._ping.set(self.loop.now)

    def _update_members(self, is_last: bool = False) -> None:
        if self.has_stepped_down:
            return
        run, members = self.run, self._membership
        is_pinging = members.ping_at <= self.loop.now
        is_over = isinstance(run.stage, stages.Done) and not is_last
        carried = None if is_over else succession.carried_over(run)
        orders = members.step(self.loop.now, regrouping.at_work(run), carried)
        if carried:
            self._share_copy(is_pinging)
            goes_on = not carried["is_over"] and len(members.taken) > 1
            self.runtime.notes.add(others_go_on=goes_on)
        for caller, order in orders:
            if caller == HERE:
                self.post(order)
                continue
            self._tell(caller, order)
            if isinstance(order, p.HostAdmitted):
                self._tell(caller, p.RecordCopy(self._copy))
            elif isinstance(order, p.HangUp):
                self._lose(caller)
        self._ping.set(members.ping_at)

    def _tell(self, caller: int, order: p.Message) -> None:
        if caller in self._callers:
            self._callers[caller].send(p.encode(order))

    def _lose(self, caller: int) -> None:
        member = self._membership.taken.get(caller)
        self._membership.lose(self.loop.now, caller)
        if caller in self._callers:
            self._callers.pop(caller).close()
        if caller in self._running and not self.run.attempt.roster.all_joined:
            self._call_off(f"{member.name if member else 'a host'} was lost as the attempt began")
        self._exited(caller, codes.LOST)
        self._ping.set(self.loop.now)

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
