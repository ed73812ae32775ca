"""A host other than the first: it starts its supervisors when told, and exits with the job's code.

Signals go to its supervisors, which know what to do even if the hub is lost.
"""

import signal
import socket
from math import inf

from rankguard_launcher.drivers.hosts.crew import Crew
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.system import ending
from rankguard_launcher.system.link import Link
from rankguard_launcher.system.runtime import Runtime

_VERDICT_WAIT = 10  # after a signal, once the supervisors have gone
_SWEEP_GRACE = 0.4


class Member:
    """For as long as one connection lasts."""

    def __init__(self, runtime: Runtime, settings: Settings, crew: Crew, secret: bytes) -> None:
        self.settings = settings  # the hub's, once we have a seat
        self.job_id = self.first_host = ""  # likewise
        self.is_orphaned = self.hub_is_dead = False
        self.signum = 0
        self._runtime, self._loop, self._crew, self._secret = runtime, runtime.loop, crew, secret
        self._link: Link
        self._leave: p.Leave | None = None
        self._heard_at, self._was_cut_off_at, self._goes_at = self._loop.now, -inf, inf
        self._notices: list[int] = []  # for the next launch
        self._is_swept, self._was_hung_up_on = True, False

    async def attend(self, sock: socket.socket, arrival: p.Arrived) -> p.Leave | None:
        """Returns once nothing of the job runs here, with the hub's last word if there was one."""
        loop, crew = self._loop, self._crew
        self._link = link = Link(loop, sock)
        link.on_message = lambda data: self._obey(p.decode(data))
        link.on_close = self._mourn
        link.send(p.encode(arrival))
        self._runtime.listen(self._pass_on)
        while not (self._leave or link.closed) and loop.now < (due := self._due):
            await loop.until(lambda: self._leave or link.closed or self._due < due, due - loop.now)
        link.close()
        if not self._leave:
            # Supervisors see a hub's death too. If they go on, it was only a proxy that hung up.
            await loop.until(lambda: not (self._was_hung_up_on and crew.pids))
            children = self._runtime.children
            await loop.until(lambda: children.are_gone, self._crew_is_gone_by - loop.now)
        await loop.until(lambda: self._is_swept)
        self._sweep(not crew.pids, _SWEEP_GRACE)
        await loop.until(lambda: self._is_swept)
        self._runtime.listen(self._runtime.unheard.append)
        return self._leave

    @property
    def _due(self) -> float:
        """Later than the hub's own deadline, so that it has its view of a partition first.

        While supervisors run, it is for them to judge.
        """
        patience = self.settings.peer_timeout + 3 * self.settings.beat_interval
        due = self._crew_is_gone_by if self._crew.pids else self._heard_at + patience
        return min(due, self._goes_at)

    @property
    def _crew_is_gone_by(self) -> float:
        """Without the hub, supervisors end their ranks by themselves, after any save."""
        times = self.settings
        most = times.peer_timeout + times.checkpoint_timeout + times.stop_timeout
        return self._heard_at + most + 2 * times.parting_time

    def _mourn(self) -> None:
        """A hub that only gives this host up says so first, which a partition may swallow."""
        self._note_silence()
        self._was_hung_up_on = True
        self.hub_is_dead = self._loop.now - self._was_cut_off_at >= self.settings.peer_timeout

    def _note_silence(self) -> None:
        if self._loop.now - self._heard_at > self.settings.peer_timeout / 2:
            self._was_cut_off_at = self._loop.now

    def _obey(self, order: p.Message) -> None:
        self._note_silence()
        self._heard_at = self._loop.now
        match order:
            case p.Beat():
                self._link.send(p.encode(order))
            case p.Seated(settings, job_id, host):
                self.settings, self.job_id, self.first_host = Settings(**settings), job_id, host
            case p.HangUp():
                self._link.close()
            case p.Launch() if self.signum:
                self._link.close()
            case p.Launch():
                self._runtime.guard.note(patience=0)
                self._crew.start(order, self._secret, self._crew_is_gone)
                while self._notices:
                    self._crew.signal(self._notices.pop(), 1)
            case p.Freeze() | p.VerdictSoFar():
                self._spare_the_save()
            case p.Sweep(is_whole, grace):
                self._sweep(is_whole, grace)
            case p.Paused(paused):
                self._loop.paused = paused
            case p.Leave():
                self._leave = order

    def _pass_on(self, event: p.Message) -> None:
        crew = self._crew
        match event:
            case p.Signalled(signum):
                self.signum, self._loop.paused = self.signum or signum, False
                self._spare_the_save()
                self._forward(signum, event.by_slurm)
                crew.signal(signal.SIGCONT)
                self._goes_at = self._goes_at if crew.pids else self._loop.now
            case p.Noticed(signum=int(signum)):
                self._forward(signum, event.by_slurm, 1) if crew.pids else self._notices.append(
                    signum
                )
            case p.Relay(signum):
                self._forward(signum, event.by_slurm)
            case p.Paused(paused):
                crew.signal(signal.SIGTSTP if paused else signal.SIGCONT, 1)
            case p.Lost():  # whoever killed our guard meant to kill all of this host's part
                self.is_orphaned, self._loop.paused = True, False
                crew.signal(signal.SIGKILL)
                self._link.close()

    def _forward(self, signum: int, by_slurm: bool, most: int | None = None) -> None:
        def forward() -> None:
            self._crew.signal(signum, most)

        self._runtime.signals.unless_slurm_delivers(signum, forward) if by_slurm else forward()

    def _spare_the_save(self) -> None:
        """If this process is killed, its guard gives the ranks their time."""
        self._runtime.guard.note(patience=self.settings.checkpoint_timeout)

    def _crew_is_gone(self, code: int) -> None:
        self._link.send(p.encode(p.Exited(code)))
        if self.signum:
            self._goes_at = self._loop.now + _VERDICT_WAIT

    def _sweep(self, is_whole: bool, grace: float) -> None:
        def swept(_: list[str]) -> None:
            self._is_swept = True
            self._link.send(p.encode(p.Rested()))

        self._is_swept = False
        ending.sweep(self._runtime, is_whole, grace, swept)
