"""A supervisor's link to the hub, and what it does when that is lost: it ends its own rank."""

import os
import socket
from typing import Any

from rankguard._wire import net
from rankguard_launcher import __version__
from rankguard_launcher.drivers.rank.processes import Supervisor
from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.settings import OFF, Settings
from rankguard_launcher.sites import pmi, tickets
from rankguard_launcher.sites.placement import Place
from rankguard_launcher.system import pump
from rankguard_launcher.system.link import Link, line
from rankguard_launcher.system.loop import Timer
from rankguard_launcher.system.runtime import Runtime

_WELCOME_WAIT = 60
_VERDICT_WAIT = 5  # of silence, past the TERM grace, from a hub that is ending the job
_ANSWER_WAIT = 8  # for the hub's part in a signal or a notice; then this rank saves by itself
_OUTPUT_WAIT = 1  # for the launcher to pass on the ranks' last lines


class Uplink:
    def __init__(
        self,
        runtime: Runtime,
        place: Place,
        sock: socket.socket,
        own: dict[str, Any] | None = None,
        has_hub: bool = False,
    ) -> None:
        """`own` has the command and settings of a supervisor that was given a command line."""
        self.code: int | None = None
        self._runtime, self._place, self._own = runtime, place, own
        self._loop, self._has_hub = runtime.loop, has_hub
        self._link = Link(self._loop, sock)
        self._link.on_message = lambda data: self._hear_hub(p.decode(data))
        self._link.on_close = lambda: self._lose_hub(silent=False)
        self._supervisor: Supervisor | None = None
        self._job: dict[str, Any] = {}
        self._heard = self._loop.now
        self._standing: p.Standing | None = None
        self._signum = 0
        self._checkpoint_ends = OFF
        self._heir = self._clean = False
        self._loss: p.Cause | None = None
        self._silent = False
        self._patience = self._loop.later(_WELCOME_WAIT, lambda: self._lose_hub(silent=True))
        self._beat, self._decision = Timer(), Timer()
        host = socket.gethostname()
        self._send(
            p.Joined(
                *(place.rank, place.size, host, f"{host}/{net.network_namespace()}"),
                each=own["settings"].get("each", False) if own else None,
                free_port=_free_port() if place.rank == 0 else 0,
                slurm_job=os.environ.get("SLURM_JOB_ID"),
                version=p.VERSION,
                release=__version__,
            )
        )

    def wait(self, ranks_missing: bool = False) -> int:
        """Run until the job has ended, and return its code."""
        self._loop.run_until(lambda: self.code is not None)
        code = self.code or 0
        if self._supervisor and not self._clean:  # the hub gave up on us, or had ended before
            self._supervisor.obey(p.Terminate(stalled=True))
            self._loop.run_until(lambda: self._clean)
        if ranks_missing:
            pmi.release_hydra(self._loop, code, after=_OUTPUT_WAIT)
        if self._loss and self._heir:
            from rankguard_launcher.sinks import leftover_record

            leftover_record.inherit(self._runtime, self._job, self._loss, code, self._silent)
            # Not after a signal, when other ranks may still be saving.
            if self._silent and self._own and self._supervisor and not self._signum:
                pmi.release_hydra(self._loop, code, after=self._supervisor.settings.parting_time)
        if self._supervisor:
            self._supervisor.finish()
        else:
            pmi.hang_up(os.environ)
        return code

    def _send(self, event: p.Message) -> None:
        self._clean |= isinstance(event, p.Clean)
        if isinstance(event, p.Signalled) and not self._signum:
            self._signum = event.signum
            self._loop.later(_ANSWER_WAIT, self._save_alone)
        if not self._loss:
            self._link.send(p.encode(event))
        elif isinstance(event, p.Clean) and self.code is None:
            self.code = self._loss.code if not self._standing else self._standing.code
        elif isinstance(event, p.Lost) or (isinstance(event, p.Signalled) and event.again):
            self._obey(p.Kill())
        elif isinstance(event, p.Ended) and self._supervisor:
            command = self._supervisor.command
            if not command or command.gone:
                self._loop.soon(self._end_alone)

    def _hear_outside(self, event: p.Message) -> None:
        if isinstance(event, p.Relay):
            self._obey(event)
            return
        if self._loop.paused and not isinstance(event, p.Paused | p.Noticed):
            self._hear_outside(p.Paused(False))
        if isinstance(event, p.Paused):
            if event.paused == self._loop.paused:
                return
            self._obey(event)  # at once, since a SIGSTOP may be next
        self._send(event)
        if isinstance(event, p.Lost):  # whoever killed the guard meant to kill all of this rank
            self._obey(p.Kill())

    def _hear_hub(self, order: p.Message) -> None:
        self._heard = self._loop.now
        self._obey(order)
        if self._supervisor and self._supervisor.ending:
            wait = self._supervisor.settings.term_grace + _VERDICT_WAIT
            self._patience.cancel()
            self._patience = self._loop.later(wait, lambda: self._lose_hub(silent=True))

    def _obey(self, order: p.Message) -> None:
        match order:
            case p.Welcome():
                self._welcome(order)
            case p.Freeze():
                self._decision = self._loop.later(_ANSWER_WAIT, lambda: self._obey(p.StopAt(None)))
            case p.StopAt():
                self._decision.cancel()
            case p.Start():
                self._heir = order.heir
            case p.Standing():
                self._standing = order
            case p.Deliver(signum) if self._supervisor:
                self._signum = signum
                timeout = self._supervisor.settings.checkpoint_timeout
                self._checkpoint_ends = min(self._checkpoint_ends, self._loop.now + timeout)
            case p.Paused(paused):
                self._loop.paused = paused
            case p.Exit(code):
                self.code = code
                self._link.close()
        if self._supervisor:
            self._supervisor.obey(order)

    def _welcome(self, welcome: p.Welcome) -> None:
        self._patience.cancel()
        self._job = job = welcome.job
        if self._own:  # these may differ from rank to rank
            job["command"] = self._own["command"]
            for name in ("follower", "probe", "interface"):
                job["settings"][name] = self._own["settings"].get(name)
        for name, value in job["variables"].items():
            os.environ[name] = value
        for own in welcome.streams:
            os.dup2(shared := self._link.fds.pop(0), own)
            os.close(shared)
        self._supervisor = Supervisor(
            self._runtime, self._place, job, self._send, 1 in welcome.streams
        )
        self._settle_input(self._supervisor.settings, welcome.feed)
        self._keep_in_touch()
        self._loop.soon(lambda: self._runtime.listen(self._hear_outside))

    def _settle_input(self, settings: Settings, feed: str) -> None:
        place = self._place
        # srun gives input to every task. MPICH's mpiexec gives the others one that never ends.
        as_launched = settings.each and settings.stdin_rank is None and place.launcher != "pmi"
        if feed:
            with self._loop.blocking():
                sock = tickets.dial(feed, _WELCOME_WAIT)
            sock.sendall(line(p.encode(p.Feed())))
            reading, writing = os.pipe()
            os.dup2(reading, 0)
            os.close(reading)
            pump.start(sock.detach(), writing)
        elif place.rank != (settings.stdin_rank or 0) and not as_launched:
            os.dup2(self._runtime.null, 0)

    def _keep_in_touch(self) -> None:
        assert self._supervisor
        settings = self._supervisor.settings
        # Longer than the hub waits, so that the record has its view of a partition first.
        if self._loop.now - self._heard > settings.peer_timeout + 2 * settings.beat_interval:
            self._lose_hub(silent=True)
        elif self.code is None:
            self._send(p.Beat())
            self._beat = self._loop.later(settings.beat_interval, self._keep_in_touch)

    def _lose_hub(self, silent: bool) -> None:
        if self._loss or self.code is not None or self._has_hub:
            return
        self._link.close()
        self._beat.cancel()
        self._loop.paused = False
        supervisor, self._silent = self._supervisor, silent
        if not supervisor:
            self._runtime.say("the job ended before this rank had joined it")
            self.code = codes.LOST
            return
        in_front = self._job["in_front"]
        who = "the process in front" if in_front else "its supervisor"
        timeout = text.duration(supervisor.settings.peer_timeout)
        how = f"no word from {who} for {timeout}" if silent else f"{who} died"
        self._loss = p.Cause(
            v.NODE_LOST, codes.LOST, how, None if in_front else 0, self._job["host"]
        )
        if self._standing:
            self._loss = p.Cause(*self._standing.cause)
        elif self._signum:
            message = f"received {text.signal_name(self._signum)}"
            self._loss = p.Cause("signal", 128 + self._signum, message)
        command = supervisor.command or (supervisor.children.get("rank") if in_front else None)
        if self._clean:
            self._send(p.Clean([]))
        elif self._signum and command and not command.gone and not supervisor.ending:
            self._obey(p.Deliver(self._signum))
            self._obey(p.StopAt(None))
            left = self._checkpoint_ends - self._loop.now
            self._loop.later(left, self._end_alone)
        else:
            self._obey(p.LoseWorld(how))
            self._end_alone()

    def _save_alone(self) -> None:
        if self._supervisor and not self._supervisor.signum:
            self._obey(p.Deliver(self._signum))
            self._obey(p.StopAt(None))

    def _end_alone(self) -> None:
        """After a silence, a restart counts on our being gone within the TERM grace."""
        assert self._supervisor
        may_linger = self._signum or not self._silent
        self._obey(p.Terminate(self._supervisor.settings.stop_timeout if may_linger else 0))


def _free_port() -> int:
    with socket.socket() as sock:
        sock.bind(("", 0))
        port: int = sock.getsockname()[1]
        return port
