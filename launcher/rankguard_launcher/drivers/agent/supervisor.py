"""Drives the rules for one rank, between the hub and the rank's processes."""

import os
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from rankguard._wire import net
from rankguard_launcher import __version__
from rankguard_launcher.drivers.agent.processes import Processes
from rankguard_launcher.drivers.steps import Steps
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HERE, HUB
from rankguard_launcher.rules.rank import moves, stages
from rankguard_launcher.rules.rank.rank import Rank
from rankguard_launcher.rules.table import Messages
from rankguard_launcher.sites import placement, pmi, tickets
from rankguard_launcher.system import pump
from rankguard_launcher.system.link import json_line
from rankguard_launcher.system.parent_link import Parent
from rankguard_launcher.system.ports import Port


class Supervisor:
    def __init__(self, parent: Parent, place: placement.Place, shared: dict[str, Any]) -> None:
        self._shared = shared  # by the plugins of all the agent's ranks
        self.parent, self.place, self._loop = parent, place, parent.loop
        # The command and settings of a rank that was given a command line.
        self.own: dict[str, Any] | None = parent.details.get("own")
        self.ticket = max(parent.environ.pop(name, "") for name in tickets.VARIABLES)
        self.has_hung_up = False
        self._rules: Rank | None = None
        self._processes: Processes | None = None
        self._shares_output = bool(place.host)
        self._ports = [Port(), Port()] if place.rank == 0 else []  # this attempt's, and the next's
        self._steps = Steps(self._loop, self._step, HERE)
        self.post = self._steps.post
        self._orders: deque[p.Message] = deque()  # the first is being carried out
        self._noted: object = None
        self._pmi_version = int(parent.details.get("has_used_pmi", False))
        parent.notes.add(pmi_version=self._pmi_version)
        parent.keeps_terminal = bool(place.launcher) and not os.isatty(parent.streams[0])

    @property
    def is_done(self) -> bool:
        return bool(self._rules and isinstance(self._rules.stage, stages.Done))

    def start(self, has_hub: bool, report: Callable[[p.Message], object]) -> None:
        self._rules, self._report = Rank(has_hub, self._loop.now, self.place.rank), report
        self._steps.wake_at(self._rules.deadline)
        report(self._introduction())
        self.parent.listen(self.post)
        self._loop.on_trouble = lambda text: self.post(p.Warn("watching", text))

    def take_streams(self, streams: dict[int, int]) -> None:
        """Those of the rankguard in front, in place of the task's own."""
        self._shares_output |= 1 in streams
        for number, fd in streams.items():
            os.dup2(fd, self.parent.streams[number], inheritable=False)
            os.close(fd)

    async def finish(self) -> None:
        """If the hub is lost, the record may fall to this rank."""
        if not (self._rules and isinstance(self._rules.stage, stages.Done)):
            return
        rank, end, parent = self._rules, self._rules.stage.end, self.parent
        if self._processes:
            await self._processes.finish()
        if not end.cause:
            return
        from rankguard_launcher.drivers import without_hub

        job = rank.job
        is_in_doubt = end.hub_may_run and job["in_front"] and rank.settings.may_restart
        goes_on = is_in_doubt and await without_hub.hub_goes_on(parent, job, bool(rank.so_far))
        if not goes_on:
            await without_hub.finish(parent.or_main(), job, end.cause, end.code, end.hub_may_run)
        if job["batch_host"] and not rank.signum:
            await without_hub.free_allocation(parent.or_main(), job, end.cause, end.code)
        # After a signal, other ranks may be saving.
        if end.hub_may_run and self.own and not (goes_on or rank.signum):
            await self.release_launcher(end.code, after=rank.settings.cut_off_time)

    async def release_launcher(self, code: int, after: float) -> None:
        if self.place.launcher == "pmi":
            await pmi.release_hydra(self._loop, self.parent.pmi, code, after)

    async def take_leave(self) -> None:
        """Of the launcher."""
        if not (self._processes and await self._processes.world.finish()):
            pmi.hang_up(self.parent.pmi, self._pmi_version)

    def code(self, otherwise: int) -> int:
        """What the thin parent exits with."""
        if self._rules and isinstance(stage := self._rules.stage, stages.Done):
            return 0 if stage.end.is_withheld else stage.end.code
        return otherwise

    def _introduction(self) -> p.Joined:
        place, own, environ = self.place, self.own, self.parent.environ
        port, next_port = [each.number for each in self._ports] or (0, 0)
        machine = "/".join(filter(None, (net.machine(), place.host)))
        return p.Joined(
            *(place.rank, place.size, socket.gethostname(), machine),
            serve=own["settings"].get("serve", False) if own else None,
            free_port=port,
            slurm_job=environ.get("SLURM_JOB_ID"),
            version=p.VERSION,
            release=__version__,
            ranks_here=placement.ranks_here(place, environ),
            next_port=next_port,
            address=((own and own["settings"].get("torchrun")) or {}).get("address", ""),
            node=placement.node(place, environ),
        )

    def _step(self, events: Messages) -> float:
        rank, is_idle = self._rules, not self._orders
        assert rank
        for party, order in rank.step(self._loop.now, events):
            if isinstance(order, p.CleanedUp) and self._ports and rank.settings.max_restarts:
                order = order.replace(ports=self._advance_ports())
            if party != HUB:
                self._orders.append(order)
            # A stopped parent reports no exit. So that the job still ends, the rank falls silent.
            elif not (isinstance(order, p.Ping | p.Snapshot) and self.parent.is_stopped):
                self._report(order)
        if any(isinstance(event, p.Ping) for _, event in events):
            self.parent.children.roots()  # which it remembers
        self._leave_notes(rank)
        if is_idle:
            self._loop.start(self._carry_out(rank))
        return rank.deadline

    def _leave_notes(self, rank: Rank) -> None:
        state = rank.stage, rank.so_far, rank.signum, rank.noticed_at, rank.is_heeding
        if rank.job and state != self._noted:
            self._noted, plan = state, moves.if_agent_dies(rank)
            until = time.monotonic() + plan.saves_until - self._loop.now
            cause, job = (plan.end.cause.values(), rank.job) if plan.end.cause else (None, None)
            ending = {"code": plan.end.code, "is_withheld": plan.end.is_withheld, "cause": cause}
            saving = {"saves_until": max(until, 0), "signum": rank.signum}
            self.parent.notes.add(job=job, grace=plan.grace, **saving, **ending)

    def _advance_ports(self) -> tuple[int, int]:
        used, planned = self._ports
        self._ports = [planned if planned.is_free() else Port(), Port()]
        for port in {used, planned} - {*self._ports}:
            port.release()
        return self._ports[0].number, self._ports[1].number

    async def _carry_out(self, rank: Rank) -> None:
        """In order, though to start a process takes a word with the thin parent."""
        while self._orders:
            match order := self._orders[0]:
                case p.Welcome():
                    self._accept_welcome(rank, order)
                case p.RestartInPlace():
                    self._begin_attempt(rank.job)
                case p.Say(message):
                    self.parent.say(message)
                case p.HangUp():
                    self.has_hung_up = True
                    self._report(
                        p.Lost("its host lost contact with the rest of the job", alone=True)
                    )
                case _:
                    assert self._processes
                    await self._processes.obey(order)
            self._orders.popleft()

    def _accept_welcome(self, rank: Rank, welcome: p.Welcome) -> None:
        job, place, settings = welcome.job, self.place, rank.settings
        if self.own:  # these may differ from rank to rank
            job["command"] = self.own["command"]
            for name in ("follower", "probe", "interface", "bind", "torchrun"):
                job["settings"][name] = self.own["settings"].get(name)
        for environ in (self.parent.environ, os.environ):
            for name, value in job["variables"].items():
                environ.pop(name, None) if value is None else environ.update({name: value})
        self._begin_attempt(job)
        # srun gives input to every task. MPICH's mpiexec gives the others one that never ends.
        as_launched = settings.is_passive or (settings.each and place.launcher != "pmi")
        as_launched &= settings.stdin_rank is None
        if welcome.feed:
            with self._loop.blocking():
                sock = tickets.dial(welcome.feed, p.WELCOME_WAIT)
            sock.sendall(json_line(p.encode(p.Feed())))
            reading, writing = os.pipe()
            self.take_streams({0: reading})
            pump.start(sock.detach(), writing)
        elif place.rank != (settings.stdin_rank or 0) and not as_launched:
            self.take_streams({0: os.dup(self.parent.null)})

    def _begin_attempt(self, job: dict[str, Any]) -> None:
        def send(event: p.Message) -> None:
            if attempt == job["attempt"]:  # or it is a late word of the last attempt's
                self.post(event)

        attempt, kept = job["attempt"], self._processes.close() if self._processes else {}
        parts = self.parent, self.place, job, send, self._shares_output
        self._processes = Processes(*parts, kept, self._shared)
