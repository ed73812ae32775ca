"""Drives the rules for one rank, between the link to the hub and the rank's processes.

It never imports MPI and never runs user code, so it answers whatever state the rank is in.
"""

import os
import socket
from typing import TYPE_CHECKING, Any

from rankguard._wire import net
from rankguard_launcher import __version__
from rankguard_launcher.drivers.rank.output import Streams
from rankguard_launcher.drivers.rank.processes import Processes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HERE, HUB
from rankguard_launcher.rules.rank import stages
from rankguard_launcher.rules.rank.rank import Rank
from rankguard_launcher.rules.table import Messages
from rankguard_launcher.sites import placement, pmi, slurm, tickets
from rankguard_launcher.system import pump
from rankguard_launcher.system.link import Link, line
from rankguard_launcher.system.loop import Alarm
from rankguard_launcher.system.ports import Port
from rankguard_launcher.system.runtime import Runtime

if TYPE_CHECKING:
    from rankguard_launcher.drivers.rank.warm import Warm


class Supervisor:
    def __init__(
        self,
        runtime: Runtime,
        place: placement.Place,
        sock: socket.socket,
        own: dict[str, Any] | None = None,
        has_hub: bool = False,
        has_agent: bool = False,
    ) -> None:
        """`own` has the command and settings of a supervisor that was given a command line."""
        self._runtime, self._loop, self._place, self._own = runtime, runtime.loop, place, own
        self._rank = Rank(has_hub, self._loop.now)
        self._processes: Processes | None = None
        self._warm: Warm | None = None
        self._streams: Streams
        self._ports = [Port(), Port()] if place.rank == 0 else []  # this attempt's, and the next's
        self._events: Messages = []
        self._alarm = Alarm(self._loop, lambda: self._loop.soon(self._step))
        self._alarm.set(self._rank.deadline)
        self._link = Link(self._loop, sock)
        self._link.on_message = lambda data: self._post(p.decode(data), HUB)
        loss = (stages.AgentDied(), HERE) if has_agent else (p.HangUp(), HUB)
        self._link.on_close = lambda: self._post(*loss)
        self._link.send(p.encode(self._introduction()))
        runtime.listen(self._post)
        self._loop.on_trouble = lambda text: self._post(p.Trouble("watching", text))

    async def wait(self) -> int:
        """Until the job has ended. Returns its code."""
        rank = self._rank
        await self._loop.until(lambda: isinstance(rank.stage, stages.Done))
        assert isinstance(rank.stage, stages.Done)
        end = rank.stage.end
        self._link.close()
        if self._warm:
            await self._warm.end()
        if end.cause:
            from rankguard_launcher.sinks import leftover_record

            is_in_doubt = end.hub_may_run and rank.job["in_front"] and rank.settings.may_restart
            told = bool(rank.so_far)
            if is_in_doubt and await leftover_record.hub_goes_on(self._runtime, rank.job, told):
                return end.code
            await leftover_record.finish_as_deputy(
                self._runtime, rank.job, end.cause, end.code, end.hub_may_run
            )
            # Not after a signal, when other ranks may still be saving.
            if end.hub_may_run and self._own and not rank.signum:
                await pmi.release_hydra(self._loop, end.code, after=rank.settings.parting_time)
        return end.code

    async def take_leave(self) -> None:
        """Of the launcher."""
        if self._processes:
            await self._processes.finish()
        else:
            pmi.hang_up(os.environ)

    def _introduction(self) -> p.Joined:
        place, own = self._place, self._own
        port, next_port = [each.number for each in self._ports] or (0, 0)
        machine = "/".join(filter(None, (net.machine(), place.seat)))
        return p.Joined(
            *(place.rank, place.size, socket.gethostname(), machine),
            serve=own["settings"].get("serve", False) if own else None,
            free_port=port,
            slurm_job=slurm.job_id(),
            version=p.VERSION,
            release=__version__,
            ranks_here=placement.ranks_here(place, os.environ),
            next_port=next_port,
            address=((own and own["settings"].get("torchrun")) or {}).get("address", ""),
            node=placement.node(place, os.environ),
        )

    def _post(self, event: p.Message, source: int = HERE) -> None:
        if not self._events:
            self._loop.soon(self._step)
        self._events.append((source, event))

    def _step(self) -> None:
        events, self._events = self._events, []
        reports = []
        for party, order in self._rank.step(self._loop.now, events):
            if isinstance(order, p.Clean) and self._ports and self._rank.settings.max_restarts:
                order = order.replace(ports=self._advance_ports())
            if party == HUB:
                reports.append(line(p.encode(order)))
            else:
                self._do(order)
        if reports:
            self._link.write(b"".join(reports))
        self._alarm.set(self._rank.deadline)

    def _advance_ports(self) -> tuple[int, int]:
        used, planned = self._ports
        self._ports = [planned if planned.is_free() else Port(), Port()]
        for port in {used, planned} - {*self._ports}:
            port.release()
        return self._ports[0].number, self._ports[1].number

    def _do(self, order: p.Message) -> None:
        match order:
            case p.Welcome():
                self._settle_in(order)
            case p.Again():
                assert self._processes
                self._processes.close()
                self._begin_attempt()
            case p.Say(message):
                self._runtime.say(message)
            case p.HangUp():
                self._link.close()
            case _:
                assert self._processes
                self._processes.obey(order)

    def _settle_in(self, welcome: p.Welcome) -> None:
        job = welcome.job
        if self._own:  # these may differ from rank to rank
            job["command"] = self._own["command"]
            for name in ("follower", "probe", "interface", "bind", "torchrun"):
                job["settings"][name] = self._own["settings"].get(name)
        os.environ.update(job["variables"])
        if floor := (self._own or {}).get("floor"):
            os.set_inheritable(floor, False)
        for own in welcome.streams if self._link.fds else ():  # they go with a link that closes
            shared = self._link.fds.pop(0)
            if own == p.FLOOR:
                floor = shared
            else:
                os.dup2(shared, own)
                os.close(shared)
        self._streams = Streams(1 in welcome.streams or bool(self._place.seat), floor, None)
        if (settings := self._rank.settings).warm and settings.max_restarts and not settings.serve:
            from rankguard_launcher.drivers.rank.warm import Warm

            self._warm = Warm(self._runtime, self._post)
        self._begin_attempt()
        self._settle_input(welcome.feed)

    def _begin_attempt(self) -> None:
        def send(event: p.Message) -> None:
            if attempt == job["attempt"]:  # or it is a late word of the last attempt's
                self._post(event)

        job = self._rank.job
        attempt = job["attempt"]
        logs = job["logs"] and os.path.join(job["logs"], f"attempt-{attempt}")
        streams = self._streams._replace(log_folder=logs)
        self._processes = Processes(self._runtime, self._place, job, send, streams, self._warm)

    def _settle_input(self, feed: str) -> None:
        place, settings = self._place, self._rank.settings
        # srun gives input to every task. MPICH's mpiexec gives the others one that never ends.
        as_launched = settings.is_passive or (settings.each and place.launcher != "pmi")
        as_launched &= settings.stdin_rank is None
        if feed:
            with self._loop.blocking():
                sock = tickets.dial(feed, p.WELCOME_WAIT)
            sock.sendall(line(p.encode(p.Feed())))
            reading, writing = os.pipe()
            os.dup2(reading, 0)
            os.close(reading)
            pump.start(sock.detach(), writing)
        elif place.rank != (settings.stdin_rank or 0) and not as_launched:
            os.dup2(self._runtime.null, 0)
