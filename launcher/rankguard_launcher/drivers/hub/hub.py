"""The sockets around the rules: supervisors' events go in, and orders go out."""

import os
import socket
from collections.abc import Callable
from typing import Any

from rankguard._wire import net
from rankguard_launcher import __version__
from rankguard_launcher.drivers.hub.survey import Surveys, stacks_text
from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import HUB
from rankguard_launcher.model.settings import OFF, Settings
from rankguard_launcher.rules.blame import Facts, diagnose_stall
from rankguard_launcher.rules.job.attempt import Job
from rankguard_launcher.rules.job.stages import Joining, Running
from rankguard_launcher.sinks.record import Record
from rankguard_launcher.sites import tickets
from rankguard_launcher.system import pump
from rankguard_launcher.system.link import Link, line
from rankguard_launcher.system.loop import Timer
from rankguard_launcher.system.runtime import Runtime

_SPARE_DESCRIPTORS = 40
_SAME = "Install one release on every host, and in every container."
_ENDING_BEAT = 1.0  # supervisors wait for the exit code only while they hear from us


class Hub:
    """One attempt at a job. `welcome` is what every supervisor is told on joining."""

    def __init__(
        self,
        runtime: Runtime,
        settings: Settings,
        record: Record,
        welcome: dict[str, Any],
        size: int | None,
    ) -> None:
        self.on_all_joined: Callable[[], object] = lambda: None
        self.on_first_rank: Callable[[], object] = lambda: None
        self.shares_output = False  # ranks get our own output streams
        self.carries_input = bool(settings.stdin_rank)  # in the launcher's place
        self.lost_in_silence = self.stopped_by_user = self.told_to_stop = False
        self._runtime, self._settings, self._record = runtime, settings, record
        self._loop, self._welcome = runtime.loop, welcome
        self._machine = f"{socket.gethostname()}/{net.network_namespace()}"
        self.job = Job(settings, size, self._machine, welcome["in_front"], self._loop.now)
        key = os.urandom(32)
        self._gate = net.Gate(key, settings.interface)
        self.ticket = tickets.issue(self._gate.address, key)
        self._links: dict[int, Link] = {}
        self._heard: dict[int, float] = {}
        self._events: list[tuple[int, p.Message]] = []
        self._surveys = Surveys(self._loop, self._broadcast)
        self._timer, self._timer_at = Timer(), OFF
        self._noted: object = ((), 0)
        self._shortest_phase_timeout = OFF
        self._master_addr: str | None = None
        self._code: int | None = None
        self._standing: p.Standing | None = None
        self._suspended = self._is_closed = False
        self._input = os.dup(0)
        self._loop.watch(self._gate.fileno(), self._admit)
        self._beat = Timer()
        self._time_beat()
        record.publish_ticket(self.ticket)

    def post(self, event: p.Message, rank: int = HUB) -> None:
        if self._suspended and isinstance(event, p.Signalled | p.Lost | p.LauncherExited):
            self._pause(False)
        if isinstance(event, p.Paused):
            self._pause(event.paused)
            return
        # Once the ranks are dismissed, their launcher may send them a TERM of its own.
        if isinstance(event, p.Signalled | p.Noticed) and (rank == HUB or self._code is None):
            self.told_to_stop = True
        if not self._events:
            self._loop.soon(self._step)
        self._events.append((rank, event))

    def run(self) -> None:
        self._step()
        self._loop.run_until(lambda: self.job.is_done)
        if not self.job.findings.has(v.STALL):
            self._runtime.reader_has_until = self.job.shutdown_by

    def dismiss(self, code: int) -> None:
        self._code = code
        self._beat.cancel()
        self._broadcast(p.Exit(code))
        self._loop.run_until(lambda: all(link.flushed for link in self._links.values()), 0.2)

    def close(self) -> None:
        self._is_closed = True
        self._timer.cancel()
        os.close(self._input)
        self._loop.forget(self._gate.fileno())
        self._gate.close()
        for link in self._links.values():
            link.close()

    def accept(self, sock: socket.socket) -> None:
        """Take a connection that has proved itself."""
        link = Link(self._loop, sock)
        link.on_message = lambda data: self._greet(link, p.decode(data))

    def _admit(self) -> None:
        for sock in self._gate.admit():
            self.accept(sock)

    def _greet(self, link: Link, message: p.Message) -> None:
        match message:
            case p.Joined() if self._code is not None:
                link.send(p.encode(p.Exit(self._code)))
            case p.Joined() if message.version != p.VERSION:
                why = f"on {message.host}: {p.mismatch(message.release, __version__)}"
                self.post(
                    p.Failed(
                        v.SETUP_FAILED, codes.CANNOT_START, f"rank {message.rank} {why}", "", _SAME
                    )
                )
                # The first release takes leave of its launcher only once it has been welcomed.
                link.send(["Welcome", self._welcome])
                link.send(p.encode(p.Exit(codes.CANNOT_START)))
            case p.Joined() if (
                message.rank in self.job.roster.members or message.rank in self._links
            ):
                self.post(
                    p.Failed(
                        v.SETUP_FAILED, codes.CANNOT_START, f"two processes are rank {message.rank}"
                    )
                )
                link.send(p.encode(p.Exit(codes.CANNOT_START)))
            case p.Joined():
                self._enrol(link, message)
            case p.Query() if self._loop.paused:
                link.send(self._view({}))
            case p.Query(stacks):
                self._surveys.start(
                    stacks, len(self._links), lambda facts: link.send(self._view(facts))
                )
            case p.Feed():
                sock = link.socket.dup()
                link.close()
                sock.setblocking(True)
                pump.start(os.dup(self._input), sock.detach())
            case p.Noticed() | p.Signalled():
                self.stopped_by_user = True
                self.post(message)
                link.send("done")

    def _enrol(self, link: Link, member: p.Joined) -> None:
        rank = member.rank
        self._links[rank], self._heard[rank] = link, self._loop.now
        link.on_message = lambda data: self._hear(rank, p.decode(data))
        link.on_close = lambda: self._lose(rank, p.Lost("its supervisor died"))
        self._send_welcome(link, rank)
        self.post(member, rank)
        if rank == 0:
            fields = self._record.fields
            fields.update(ranks=member.size, slurm_job=member.slurm_job or fields["slurm_job"])
            self.on_first_rank()
        most = os.sysconf("SC_OPEN_MAX")
        if len(self._links) == 1 and member.size + _SPARE_DESCRIPTORS > most:
            message = f"{member.size} ranks need as many open files here, and the limit is {most}"
            self.post(
                p.Failed(v.SETUP_FAILED, codes.CANNOT_START, message, "", "Raise it: ulimit -Hn.")
            )
        if len(self._links) == 1 and (self._settings.stdin_rank or 0) >= member.size:
            message = f"--stdin-rank must be below {member.size}, the number of ranks"
            self.post(p.Failed(v.SETUP_FAILED, codes.CANNOT_START, message))

    def _send_welcome(self, link: Link, rank: int) -> None:
        streams, feed = {1: 1, 2: 2} if self.shares_output else {}, ""
        if self.carries_input and rank == (self._settings.stdin_rank or 0):
            if link.socket.family == socket.AF_UNIX:
                streams[0] = self._input
            else:
                feed = self.ticket
        welcome = p.Welcome(self._welcome, tuple(streams), feed)
        link.send(p.encode(welcome), [os.dup(fd) for fd in streams.values()])

    def _hear(self, rank: int, event: p.Message) -> None:
        self._heard[rank] = self._loop.now
        match event:
            case p.Beat():
                return
            case p.Snapshot():
                self._surveys.hear(rank, event)
                return
            case p.Phases(names, timeout):
                self._record.timeline.set_phases(self._record.now(), rank, names)
                self._record.write_soon()
                if (timeout or OFF) < self._shortest_phase_timeout:  # everyone must look as often
                    self._shortest_phase_timeout = timeout or OFF
                    self._broadcast(p.Phases([], timeout))
        self.post(event, rank)

    def _lose(self, rank: int, event: p.Lost) -> None:
        self._links.pop(rank).close()
        self.post(event, rank)

    def _pause(self, paused: bool) -> None:
        if paused != self._suspended:
            self._suspended = self._loop.paused = paused
            self._broadcast(p.Paused(paused))

    def _time_beat(self) -> None:
        self._beat.cancel()
        interval = min(self._settings.beat_interval, _ENDING_BEAT if self.job.is_ending else OFF)
        self._beat = self._loop.later(interval, self._keep_in_touch)

    def _keep_in_touch(self) -> None:
        self._time_beat()
        self._broadcast(p.Beat())
        now, timeout, members = self._loop.now, self._settings.peer_timeout, self.job.roster.members
        silent = [rank for rank in self._links if now - self._heard[rank] > timeout]
        if not silent:
            return
        self.lost_in_silence = True
        # The ranks of a lost host were not all last heard at the same instant.
        quiet = [rank for rank in self._links if now - self._heard[rank] > timeout / 2]
        lost_machines = {members[rank].machine for rank in silent}
        others = {members[rank].machine for rank in self._links} - {self._machine}
        fine = {members[rank].machine for rank in self._links.keys() - quiet}
        message = f"no word from its supervisor for {text.duration(timeout)}"
        if len(others) > 1 and not others & fine:
            lost_machines = others
            why = f"cut off: no word from any other host for {text.duration(timeout)}"
            here = HUB if self._welcome["in_front"] else 0
            self.post(
                p.Failed(v.NODE_LOST, codes.LOST, why, "", "Check this host's network."), here
            )
        for rank in sorted(quiet):
            if members[rank].machine in lost_machines:
                self._lose(rank, p.Lost(message, silent=True))

    def _step(self) -> None:
        if self._is_closed:  # the record belongs to the next attempt by now
            return
        events, self._events = self._events, []
        was_joining, was_ending = isinstance(self.job.stage, Joining), self.job.is_ending
        for rank, action in self.job.step(self._loop.now, events):
            match action:
                case p.Say(message):
                    self._runtime.say(message)
                case p.Diagnose():
                    self._surveys.start(True, len(self._links), self._diagnose)
                case p.Start() if rank in self._links:
                    start = action.replace(master_addr=self._address_of_rank_0(action.hosts))
                    self._links[rank].send(p.encode(start))
                case _ if rank == HUB:
                    self._broadcast(action)
                case _ if rank in self._links:
                    self._links[rank].send(p.encode(action))
        if was_joining and isinstance(self.job.stage, Running):
            self.on_all_joined()
            self._record.write()
        if self.job.is_ending and not was_ending:
            self._time_beat()
        self._take_notes()
        if self.job.deadline < self._timer_at:  # one that has moved later is found when we wake
            self._timer.cancel()
            self._timer_at = self.job.deadline
            self._timer = self._loop.later(self._timer_at - self._loop.now, self._wake)

    def _wake(self) -> None:
        self._timer_at = OFF
        self._loop.soon(self._step)

    def _take_notes(self) -> None:
        job, record = self.job, self._record
        winding_down = job.work_is_over or job.stop.signum or job.stop.is_heeded
        name = "shutdown" if winding_down else "other" if job.roster.all_ready else "startup"
        record.timeline.set_background(record.now(), name, overrides=job.work_is_over)
        verdict = job.findings.verdict()
        if verdict.causes and self._noted != (verdict.causes, verdict.code):
            self._noted = verdict.causes, verdict.code
            record.note(verdict)
            standing = p.Standing(verdict.causes[0].replace(detail="").values(), verdict.code)
            if standing != self._standing:
                self._standing = standing
                self._broadcast(standing)
                patience = (
                    {"patience": self._settings.checkpoint_timeout} if job.stop.signum else {}
                )
                self._runtime.guard.bequeath(
                    standing=standing.values(), **(patience if self._welcome["in_front"] else {})
                )

    def _address_of_rank_0(self, hosts: int) -> str:
        """Taken from a connection between hosts, so it is known to work."""
        if self._master_addr is None:
            remote = [ip for link in self._links.values() if (ip := _local_ip(link))]
            beside_us = self.job.roster.members[0].machine == self._machine
            if hosts == 1:
                self._master_addr = "127.0.0.1"
            elif beside_us and remote:
                self._master_addr = remote[0]
            else:
                self._master_addr = _peer_ip(self._links.get(0)) or "127.0.0.1"
        return self._master_addr

    def _diagnose(self, facts: Facts) -> None:
        self._record.keep_stacks(stacks_text(facts, every_rank=True))
        self.post(diagnose_stall(facts))

    def _view(self, facts: Facts) -> dict[str, Any]:
        members = self.job.roster.members
        return {
            "stage": "suspended" if self._loop.paused else type(self.job.stage).__name__.lower(),
            "ranks": [
                {"rank": rank, "host": members[rank].host, "answered": rank in facts}
                | dict(facts.get(rank, {}))
                for rank in sorted(members)
            ],
        }

    def _broadcast(self, order: p.Message) -> None:
        data = line(p.encode(order))
        for link in self._links.values():
            link.write(data)


def _local_ip(link: Link) -> str:
    return net.ip_of(link.socket.getsockname())


def _peer_ip(link: Link | None) -> str:
    try:
        return net.ip_of(link.socket.getpeername()) if link else ""
    except OSError:  # it has hung up, which we are about to hear
        return ""
