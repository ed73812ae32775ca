"""Starts and ends one rank's processes as the rules order, and reports all that happens to them."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from rankguard_launcher.drivers.rank import program
from rankguard_launcher.drivers.rank.activity import Activity
from rankguard_launcher.drivers.rank.callers import Callers
from rankguard_launcher.drivers.rank.child import Child
from rankguard_launcher.drivers.rank.collectives import Collectives
from rankguard_launcher.drivers.rank.environment import Environment, has_own_server
from rankguard_launcher.drivers.rank.hook import HookReports
from rankguard_launcher.drivers.rank.lines import Lines
from rankguard_launcher.drivers.rank.output import Output, Streams
from rankguard_launcher.drivers.rank.progress import Progress
from rankguard_launcher.drivers.rank.serving import Serving
from rankguard_launcher.drivers.rank.signals import Signals
from rankguard_launcher.drivers.rank.survey.subject import Subject
from rankguard_launcher.drivers.rank.survey.surveyor import Surveyor
from rankguard_launcher.drivers.rank.teardown import Teardown
from rankguard_launcher.drivers.rank.waiting import Waiting
from rankguard_launcher.drivers.rank.world import World
from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.settings import OFF, Settings
from rankguard_launcher.sites import mpi, placement, scheduler
from rankguard_launcher.system import cgroup, guard, procfs, programs
from rankguard_launcher.system.children import CLOSED
from rankguard_launcher.system.link import Link
from rankguard_launcher.system.runtime import Runtime

if TYPE_CHECKING:
    from rankguard_launcher.drivers.rank.warm import Warm

_USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_SEARCH_FOLDER = ("openmpi", "slurm")  # these look for a program in the working folder too


class Processes:
    def __init__(
        self,
        runtime: Runtime,
        place: placement.Place,
        job: dict[str, Any],
        send: Callable[[p.Message], object],
        streams: Streams,
        warm: "Warm | None",
    ) -> None:
        self.settings = settings = Settings(**job["settings"])
        self.children: dict[str, Child] = {}
        self._runtime, self._place, self._job, self._send = runtime, place, job, send
        self._loop, self._streams, self._warm = runtime.loop, streams, warm
        self._output: Output | None = None
        self._callers = Callers(self._loop)
        self._activity = activity = Activity(self._loop, settings, send)
        collectives = Collectives(self._loop, send)
        self._progress = Progress(
            self._loop, settings, place.rank == 0, activity, collectives, send
        )
        self._signals = Signals(runtime, self._callers, self._activity, send)
        self._world = World(runtime, place, send, self._aborted, settings.is_passive)
        parts = self.children, self._world, activity, self._progress, collectives
        self._surveyor = Surveyor(Subject(runtime, place, *parts, job["flight"]), send)
        self._has_own_server = has_own_server(settings, place.rank)
        self._serving = Serving(self._loop, self._has_own_server, send)
        self._probe: Any = None
        self._tidy: Callable[[], object] = lambda: None
        self._hook = HookReports(runtime, settings, self.children, self._world, send)
        self._world.on_barrier = self._hook.guess
        if warm:
            self._hook.on_loading = warm.learn
        self._waiting: Waiting | None = None
        self._teardown: Teardown | None = None
        self._roll_calls: set[bool] = set()
        self._server_is_ready = False
        self._oom_kills = cgroup.OomKills(self._loop)
        self._callers.takers = {
            "process": self._activity.attach,
            "server": self._attach_server,
            "client": self._serving.attach_client,
            "term": self._attach_term,
            "hook": self._hook.attach,
            "collectives": collectives.attach,
        }
        runtime.children.before_reaping = self._hear_everything
        runtime.children.after_reaping = self._check_children

    @property
    def ending(self) -> bool:
        return self._teardown is not None

    @property
    def command(self) -> Child | None:
        """The process that runs the user's command, if that is on this rank."""
        return self.children.get(self.settings.command_role)

    def obey(self, order: p.Message) -> None:
        match order:
            case p.Start():
                self._start(order)
            case p.Proceed():
                self._serving.proceed()
            case p.Deliver() if self._teardown:
                self._teardown.stop_waiting()
            case p.Deliver():
                self._callers.drain()
                self._hook.stop_holding()
                deliver = self._signals.prepare(order, self.command, self._hook.leaving())
                self._surveyor.after_urgent(deliver, p.SURVEY_TIME[p.PARTING])
            case p.Relay():
                self._signals.relay(order, self.command)
            case p.Freeze():
                self._signals.freeze()
            case p.StopAt(step):
                self._activity.decide(step)
            case p.Phases(stall_timeout=timeout):
                self._progress.sample_for(timeout or OFF)
            case p.Watch(on):
                self._watch(on)
            case p.Release():
                self._hook.release()
            case p.RollCall(for_hint):
                self._roll_calls.add(for_hint)
                self._hear_everything()
                self._runtime.children.reap()
            case p.FailBatch():
                self._serving.fail(order)
            case p.Interrupt():
                self._serving.interrupt(order)
            case p.Unyielding():
                self._serving.name_unyielding(order)
            case p.LoseWorld(reason):
                self._serving.lose(reason)
                if self._teardown:
                    self._teardown.stop_waiting()
            case p.Drain():
                self._serving.drain()
            case p.StopServers():
                self._stop_servers()
            case p.Survey():
                self._surveyor.answer(order)
            case p.Paused(paused):
                self._loop.paused = paused
                self._runtime.children.signal_all(signal.SIGSTOP if paused else signal.SIGCONT)
            case p.Terminate():
                self._terminate_after_survey(order)
            case p.Hasten():
                self._surveyor.release()
                self._terminate(p.Terminate()).hasten()
            case p.Kill():
                self._surveyor.release()
                self._terminate(p.Terminate(stalled=True)).kill()
            case _:
                raise TypeError(f"nothing carries out {order}")

    def close(self) -> None:
        """Another attempt follows in this supervisor."""
        for part in (self._callers, self._world, self._surveyor, self._oom_kills, self._output):
            if part:
                part.close()

    async def finish(self) -> None:
        await self._world.finish()
        self._tidy()
        if self.settings.server:
            from rankguard_launcher.sites import trtllm

            trtllm.remove_temporary_workspace()

    # Starting

    def _start(self, start: p.Start) -> None:
        settings, place = self.settings, self._place
        try:
            at = f"{self._callers.address} {self._callers.token}"
            self._environment = environment = Environment(self._job, settings, place, start, at)
        except OSError as error:
            self._send(
                p.Failed(v.SETUP_FAILED, codes.CANNOT_START, f"cannot prepare the rank: {error}")
            )
            return
        if self._warm:
            is_last = self._job["attempt"] > settings.max_restarts
            ahead = None if is_last else environment.of_next_attempt
            self._warm.expect(self._world, ahead, start.local_size)
        environ = environment.in_world()
        argv = environment.server_command() if settings.serve else self._job["command"]
        if torchrun := environment.torchrun:
            argv, attempt = torchrun.command(argv), self._job["attempt"]
            self._streams = self._streams._replace(routes=torchrun.routes(attempt))
            self._tidy = partial(torchrun.tidy, attempt)
        if not settings.serve or settings.reads_output:
            is_native = not settings.serve and programs.is_native(argv)
            self._output = Output(
                self._runtime, settings, place, self._streams, is_native, self._send
            )
        self._progress.start(Lines(self._loop, settings, self._output, self._family, self._send))
        if scheduler.current().job_id():
            self._loop.start(self._surveyor.keep_reading_stacks())
        with self._world.joining(environ), self._bound(start):
            started = self._spawn(
                "rank", argv, environment.seal(environ, "server" if settings.serve else "each")
            )
        if started and not settings.serve:
            self._world.mismatch.started(argv, self.children["rank"].pid)
        if started and not self._has_own_server:
            self._send(p.Ready())
        if started and place.rank == 0 and settings.serve:
            cpus = os.sched_getaffinity(0)
            os.sched_setaffinity(0, placement.launchers_cpus(place, os.environ))
            self._spawn("task", self._job["command"], environment.outside_world("task"))
            os.sched_setaffinity(0, cpus)
        if settings.probe and settings.probe_interval < OFF and start.local_rank == 0:
            from rankguard_launcher.drivers.rank.probe import Probe

            environ = placement.without_world(os.environ)
            self._probe = Probe(self._runtime, settings, environ, self._send)

    @contextlib.contextmanager
    def _bound(self, start: p.Start) -> Iterator[None]:
        """What is started within this inherits the rank's processors."""
        if not self.settings.bind:
            yield
            return
        from rankguard_launcher.system import binding, gpus

        allowed, local = frozenset(os.sched_getaffinity(0)), (start.local_rank, start.local_size)
        cpus = binding.choose(self.settings.bind, *local, allowed, gpus.visible())
        os.sched_setaffinity(0, cpus)
        yield
        os.sched_setaffinity(0, allowed)

    def _spawn(self, role: str, argv: list[str], environ: dict[str, str]) -> bool:
        runtime, settings = self._runtime, self.settings
        child = Child(runtime, role, self._send)
        fds = {} if role == settings.command_role else {0: runtime.null}
        child.output = None if settings.serve else self._output
        fds |= self._output.fds if self._output else {}
        environ["_RANKGUARD_PARENT"] = str(os.getpid())  # these two are for the start-up hook
        if self._place.size > 1 or settings.reads_output or settings.has_stall_timeout:
            stdout = os.fstat(fds.get(1, 1))
            environ["_RANKGUARD_STDOUT"] = f"{stdout.st_dev}:{stdout.st_ino}"
        # Slurm may send these to every process, and neither of the two is meant to die of them.
        blocked: tuple[int, ...] = _USER_SIGNALS if role == "helper" else ()
        if role == "rank" and self._has_own_server:
            blocked = (*guard.ENDING, *_USER_SIGNALS)
        try:
            argv = program.resolve(argv, environ, in_folder=self._place.launcher in _SEARCH_FOLDER)
            on_exit = partial(self._exited, child)
            if self._warm:
                child.pid = self._warm.spawn(argv, environ, on_exit, fds)
            else:
                if settings.is_passive and not self._place.launcher:
                    fds = dict.fromkeys(runtime.guard.closed_streams, CLOSED) | fds
                child.pid = runtime.children.spawn(argv, environ, on_exit, fds, blocked, True)
        except (OSError, ValueError) as error:
            self._send(program.cannot_run(argv[0], error))
            return False
        finally:
            if child.output:
                child.output.handed_over()
        self.children[role] = child
        return True

    def _family(self) -> list[procfs.Process]:
        rank = self.children.get("rank")
        return self._runtime.children.family(rank.pid) if rank else []

    def _stop_servers(self) -> None:
        if self._has_own_server and not self.settings.stop_helper:
            self._serving.stop()
        else:
            environ = self._environment.outside_world("helper")
            self._spawn("helper", self._environment.helper_command(), environ)

    # What the rank's processes say

    def _attach_server(self, link: Link, pid: int, role: str) -> None:
        self._activity.attach(link, pid, role, self._hear_server)
        self._serving.attach_server(link, self._activity.programs[-1])

    def _hear_server(self, message: Any) -> None:
        match message:
            case ["library", vendor]:
                self._world.mismatch.vendor = vendor
                self._send(p.Dialled())
            case ["no-mpi", why]:
                problem = f"no MPI library: {why}"
                self._send(p.Failed(v.SETUP_FAILED, codes.CANNOT_START, problem, "", mpi.INSTALL))
            case ["wrong-size", size]:
                self._send(self._world.mismatch.wrong_size(size))
            case ["signal", signum]:
                self._signals.came_to_server(signum)
            case ["severed" | "broken" as what, how, *traceback]:
                self.children["rank"].announce(1, how, "".join(traceback), echo=what == "severed")
            case _:
                if message == ["ready"]:
                    self._server_is_ready = True
                    self._world.note_shared_memory()
                self._serving.hear_server(message)

    def _attach_term(self, link: Link, pid: int) -> None:
        def caught(_: bytes) -> None:
            server = self.children.get("rank") if self.settings.serve else None
            if not self.ending:
                self._signals.term_came_to(pid, any(pid == c.pid for c in self.children.values()))
            elif server and pid == server.pid and (process := procfs.find(pid)):
                process.send(signal.SIGKILL)  # no batch has a handler, so this is TERM's default

        link.on_data = caught

    def _aborted(self, code: int) -> None:
        """The rank waits for its launcher to kill it, which we do in the launcher's place."""
        child = self.children["rank"]
        if code == 0 and not self.settings.serve:  # as from a rank whose search has an answer
            self._send(p.Concluded())
        elif not self._world.mismatch.explain(1):
            child.announce(code & 0xFF or 1, f"called MPI_Abort with {code}")
        if self._signals.signum or self.settings.serve or self._world.mismatch.explain(1):
            for process in self._runtime.children.family(child.pid):
                process.send(signal.SIGKILL)

    def _hear_everything(self) -> None:
        self._callers.drain()
        self._world.drain()

    def _exited(self, child: Child, status: int) -> None:
        if self.settings.max_restarts or self.settings.metrics:
            self._progress.look()  # to know how far this attempt got
        by_itself = child.role == "rank" and not child.ours
        with self._loop.only_watching():
            if by_itself and (mismatch := self._world.mismatch.explain(status, child.last_lines())):
                self._world.mismatch.report(mismatch)
        for_memory = status in (-9, 137) and self._oom_kills.rose()
        world = self._world
        if child.role != "helper" and status:
            world.note_death()
        child.exited(
            status,
            for_memory and not child.ours,
            unfinalized=world.unfinalized,
            finalized=world.finalized,
            absent=not world.dialled and self._runtime.children.are_gone,
        )
        if self._output and child.has_failed:
            self._output.reveal()

    def _check_children(self) -> None:
        for child in self.children.values():
            child.check()
        rank = self.children.get("rank")
        while self._roll_calls and not (rank and rank.is_dying):
            self._send(p.Present(self._roll_calls.pop()))
        if self._teardown:
            self._teardown.look()

    def _watch(self, on: bool) -> None:
        if self._waiting:
            self._waiting.stop()
        if on and "rank" in self.children:
            pid = self.children["rank"].pid
            self._waiting = Waiting(self._runtime, pid, self._world, self._waits, asks=True)

    def _waits(self, how: str) -> None:
        may_be_saving = how == p.IN_MPI and self._signals.signum and not self._hook.leaving()
        self._send(p.Waiting("" if may_be_saving else how))

    # Ending

    def _terminate_after_survey(self, order: p.Terminate) -> None:
        def terminate() -> None:
            self._terminate(order.replace(patience=max(until - self._loop.now, 0)))

        until = self._loop.now + order.patience
        if self._surveyor.is_urgent:
            self._send(p.Finishing())
        self._surveyor.after_urgent(terminate, order.patience)

    def _terminate(self, order: p.Terminate) -> Teardown:
        if self._teardown:
            return self._teardown
        self._runtime.children.reap()
        if self._probe:
            self._probe.stop()
        self._watch(False)
        self._progress.stop()
        if self._output:
            self._output.handed_over()  # a served job's, which a stop helper might have needed
        self._activity.decide(None)
        self._hear_everything()
        self._hook.stop_holding()
        server = self.children.get("rank") if self._has_own_server else None
        parts = self.children, self._world, self._hook, self._output, server
        self._teardown = Teardown(self._runtime, self.settings, *parts, self._send)
        self._teardown.start(order, is_under_srun=self._place.launcher == "slurm")
        if server and not self._server_is_ready:
            self._kill_starting(server)
        return self._teardown

    def _kill_starting(self, server: Child) -> None:
        """It has nothing to save, and would not report a TERM that a thread of MPI_Init's took."""
        if server.status is None and (process := procfs.find(server.pid)):
            process.send(signal.SIGKILL)
