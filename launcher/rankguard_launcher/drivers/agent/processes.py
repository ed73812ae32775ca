"""Starts and ends one rank's processes as the rules order, and reports all that happens to them."""

import contextlib
import os
import signal
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from rankguard_launcher.drivers import plugins
from rankguard_launcher.drivers.agent import program
from rankguard_launcher.drivers.agent.activity import Activity
from rankguard_launcher.drivers.agent.callers import Callers
from rankguard_launcher.drivers.agent.child import Child
from rankguard_launcher.drivers.agent.environment import Environment, name_command
from rankguard_launcher.drivers.agent.hook import HookReports
from rankguard_launcher.drivers.agent.output import Output, Streams
from rankguard_launcher.drivers.agent.plugin import Command, Facts, RankPlugin
from rankguard_launcher.drivers.agent.signals import Signals
from rankguard_launcher.drivers.agent.surveys import Surveys
from rankguard_launcher.drivers.agent.teardown import Teardown
from rankguard_launcher.drivers.agent.waiting import WaitWatch
from rankguard_launcher.drivers.agent.world import World
from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.sites.placement import Place
from rankguard_launcher.system import cgroup, procfs, programs
from rankguard_launcher.system.children import CLOSED, OnExit
from rankguard_launcher.system.link import Link
from rankguard_launcher.system.parent_link import Parent

P = TypeVar("P", bound=RankPlugin)

_SLOW_DEATH = 0.2  # well within the time that the hub waits for the answer to a roll call
_SEARCH_FOLDER = ("openmpi", "slurm")  # these look for a program in the working folder too


class Processes:
    """Of one attempt. Its public names are what plugins work with."""

    def __init__(
        self,
        parent: Parent,
        place: Place,
        job: dict[str, Any],
        send: Callable[[p.Message], object],
        shares_output: bool,
        kept: dict[str, Any],
        shared: dict[str, Any],
    ) -> None:
        self.parent, self.place, self.job, self.send = parent, place, job, send
        self.kept = kept  # by plugins, from one attempt to the next
        self.shared = shared  # likewise, and by all the ranks of this agent
        self.loop, self.settings = parent.loop, Settings(**job["settings"])
        self.children: dict[str, Child] = {}  # by role
        logs = job["logs"] and os.path.join(job["logs"], f"attempt-{job['attempt']}")
        self.streams = Streams(shares_output, logs)
        self.output: Output | None = None
        self.callers = callers = Callers(self.loop)
        self.activity = Activity(self.loop, self.settings, send)
        self.signals = Signals(parent, callers, self.activity, send)
        self.world = World(parent, place, send, self._aborted, self.settings.is_passive)
        self.hook = HookReports(parent, self.settings, self.children, self.world, send)
        at = f"{callers.address} {callers.token}"
        self.environment = Environment(parent.environ, job, place, at)
        self.launch: Callable[[Command, OnExit], Awaitable[int]] = self.launch_afresh
        self.start: p.Start
        self._runs_command = self.settings.command_role == "rank"  # and not a server
        self._surveys = Surveys(self.loop, self._facts, send)
        self._waiting: WaitWatch | None = None
        self._teardown: Teardown | None = None
        self._roll_calls: set[bool] = set()
        self._oom_kills = cgroup.OomKills(self.loop, parent.pid)
        self.world.on_barrier.append(self.hook.guess)
        callers.takers |= {"process": self.activity.attach, "hook": self.hook.attach}
        callers.takers["term"] = self._attach_term
        parent.children.mark = callers.token
        parent.children.before_reaping = self._hear_everything
        parent.children.after_reaping = self._check_children
        self._plugins: dict[str, RankPlugin] = {}
        for row, kind in plugins.of_rank(self.settings).items():
            self._plugins[row] = kind(self)

    @property
    def command(self) -> Child | None:
        """The process that runs the user's command, if that is on this rank."""
        return self.children.get(self.settings.command_role)

    def plugin(self, kind: type[P]) -> P:
        return next(plugin for plugin in self._plugins.values() if isinstance(plugin, kind))

    def family(self, role: str = "rank") -> list[procfs.Process]:
        child = self.children.get(role)
        return self.parent.children.family(child.pid) if child else []

    def variables(self, attempt: int, start: p.Start) -> dict[str, str]:
        """Those of the rank's own process that change from one attempt to the next."""
        variables = {"RANKGUARD_ATTEMPT": str(attempt)}
        for plugin in self._plugins.values():
            variables |= plugin.variables(attempt, start)
        return variables

    async def obey(self, order: p.Message) -> None:
        await self._tell_plugins(lambda plugin: plugin.obey(order))
        match order:
            case p.Start():
                await self._start(order)
            case p.Deliver() | p.LoseWorld() if self._teardown:
                self._teardown.stop_waiting()
            case p.Deliver():
                self.callers.drain()
                self.hook.stop_holding()
                deliver = self.signals.prepare(order, self.command, self.hook.leaving())
                self._surveys.after_urgent(deliver, p.SURVEY_TIME[p.BEFORE_TERM])
            case p.Relay():
                self.signals.relay(order, self.command)
            case p.FreezeStep():
                self.signals.freeze()
            case p.StopAt(step):
                self.activity.decide(step)
            case p.Watch(on):
                self._watch(on)
            case p.Release():
                self.hook.release()
            case p.RollCall(for_hint):
                self._roll_calls.add(for_hint)
                self._hear_everything()
                self.parent.children.reap()
                self.loop.later(_SLOW_DEATH, self._announce_slow_death)
            case p.Survey():
                self._surveys.answer(order)
            case p.Paused(paused):
                self.loop.paused = paused
                self.parent.children.signal_all(signal.SIGSTOP if paused else signal.SIGCONT)
            case p.Terminate():
                self._terminate_after_survey(order)
            case p.ShortenGrace():
                self._surveys.release()
                self._terminate(p.Terminate()).shorten_grace()
            case p.Kill():
                self._surveys.release()
                self._terminate(p.Terminate(stalled=True)).kill()

    def close(self) -> dict[str, Any]:
        """Another attempt follows, in place. Returns what plugins keep for it."""
        for part in (self.callers, self.world, self._oom_kills, self.output):
            if part:
                part.close()
        self._call_plugins(lambda plugin: plugin.close())
        return self.kept

    async def finish(self) -> None:
        await self._tell_plugins(lambda plugin: plugin.finish())

    def _call_plugins(self, call: Callable[[RankPlugin], object]) -> None:
        for row, plugin in self._plugins.items():
            with self._guarding(row):
                call(plugin)

    async def _tell_plugins(self, call: Callable[[RankPlugin], Awaitable[object]]) -> None:
        for row, plugin in self._plugins.items():
            with self._guarding(row):
                await call(plugin)

    def _guarding(self, row: str) -> contextlib.AbstractContextManager[None]:
        return self.loop.only_watching() if plugins.only_observes(row) else contextlib.nullcontext()

    async def _facts(self, purpose: str, deadline: float) -> Facts:
        facts: Facts = {}
        for plugin in self._plugins.values():
            facts |= await plugin.facts(purpose, deadline)
        if purpose not in (p.BEFORE_TERM, p.PACE, p.MPI_PACE, p.THROTTLING):
            rank = self.children.get("rank")
            facts |= self.activity.facts() | {"running": bool(rank and not rank.gone)}
            facts["stopped"] = any(process.state == "T" for process in self.family())
        return facts

    # Starting

    async def _start(self, start: p.Start) -> None:
        self.start, environment = start, self.environment
        await self._tell_plugins(lambda plugin: plugin.starting())
        try:
            environment.of_rank = self.variables(self.job["attempt"], start)
            command = Command("rank", self.job["command"], environment.in_world())
            self._call_plugins(lambda plugin: plugin.prepare(command))
        except OSError as error:
            why = f"cannot prepare the rank: {error}"
            self.send(p.Failed(v.SETUP_FAILED, codes.CANNOT_START, why))
            return
        if self._runs_command and self.place.launcher == "openmpi":
            name_command(command.environ, *self.job["command"])
        if self._runs_command or self.settings.reads_output:
            is_native = self._runs_command and programs.is_native(command.argv)
            parts = self.parent, self.settings, self.place, self.streams
            self.output = Output(*parts, is_native, self.send)
        with self.world.joining(command.environ, command.fds):
            has_started = await self.spawn(command)
        if has_started:
            if self._runs_command:
                self.world.mismatch.started(command.argv, self.children["rank"].pid)
            if not command.is_built_in:
                self.send(p.Ready())
            await self._tell_plugins(lambda plugin: plugin.started())

    async def spawn(self, command: Command) -> bool:
        """False if it could not be run, which the hub has then been told."""
        parent, settings, environ, fds = self.parent, self.settings, command.environ, command.fds
        child = Child(parent, command.role, self.send)
        child.output = self.output if self._runs_command else None
        child.is_built_in = command.is_built_in
        fds |= {} if command.role == settings.command_role else {0: parent.null}
        fds |= self.output.fds if self.output else {}
        role = {"rank": "each" if self._runs_command else "server"}.get(command.role, command.role)
        self.environment.seal(environ, role)
        # These three are for the start-up hook.
        environ |= {"_RANKGUARD_PARENT": str(parent.pid), "_RANKGUARD_AGENT": str(os.getpid())}
        if self.place.size > 1 or settings.reads_output or settings.has_stall_timeout:
            stdout = os.fstat(fds.get(1, parent.streams[1]))
            environ["_RANKGUARD_STDOUT"] = f"{stdout.st_dev}:{stdout.st_ino}"
        try:
            in_folder = self.place.launcher in _SEARCH_FOLDER
            command.argv = program.resolve(command.argv, environ, in_folder)
            with self.callers.held():  # until we know the pid, we would not know who calls
                child.pid = await self.launch(command, partial(self._exited, child))
        except (OSError, ValueError) as error:
            self.send(program.cannot_run(command.argv[0], error))
            return False
        finally:
            if child.output:
                child.output.handed_over()
        self.children[command.role] = child
        if child is self.command:
            parent.notes.add(command=child.pid)
        return True

    async def launch_afresh(self, command: Command, on_exit: OnExit) -> int:
        closed = self.parent.details.get("closed", ()) if self.settings.is_passive else ()
        fds = dict.fromkeys(closed, CLOSED) | command.fds
        return await self.parent.children.spawn(
            command.argv, command.environ, on_exit, fds, command.blocked, command.cpus
        )

    # What the rank's processes say

    def _attach_term(self, link: Link, pid: int) -> None:
        def caught(_: bytes) -> None:
            server = None if self._runs_command else self.children.get("rank")
            if not self._teardown:
                self.signals.term_came_to(pid, any(pid == c.pid for c in self.children.values()))
            elif server and pid == server.pid and (process := procfs.find(pid)):
                process.send(signal.SIGKILL)  # no batch has a handler, so this is TERM's default

        link.on_data = caught

    def _aborted(self, code: int) -> None:
        """The rank waits for its launcher to kill it, which we do in the launcher's place."""
        if code == 0 and self._runs_command:  # as from a rank whose search has an answer
            self.send(p.AbortedWithZero())
        elif not self.world.mismatch.explain(1):
            self.children["rank"].announce(code & 0xFF or 1, f"called MPI_Abort with {code}")
        if self.signals.signum or not self._runs_command or self.world.mismatch.explain(1):
            for process in self.family():
                process.send(signal.SIGKILL)

    def _hear_everything(self) -> None:
        self.callers.drain()
        self.world.drain()

    def _exited(self, child: Child, status: int) -> None:
        self._call_plugins(lambda plugin: plugin.exited())
        world, by_itself = self.world, child.role == "rank" and not child.ours
        with self.loop.only_watching():
            if by_itself and (mismatch := world.mismatch.explain(status, child.last_lines())):
                world.mismatch.report(mismatch)
        for_memory = status in (-9, 137) and self._oom_kills.rose()
        if child.role != "helper" and status:
            world.note_death()
        child.exited(
            status,
            for_memory and not child.ours,
            unfinalized=world.unfinalized,
            finalized=world.finalized,
            absent=not world.uses_mpi and self.parent.children.are_gone,
        )
        if self.output and child.has_failed:
            self.output.reveal()

    def _announce_slow_death(self) -> None:
        """A process can take many seconds to free its GPU, while its peers fail of its absence."""
        rank = self.children.get("rank")
        process = procfs.find(rank.pid) if rank and self._roll_calls and rank.is_dying else None
        if rank and process and rank.status is None and (status := process.status_at_exit()):
            self._call_plugins(lambda plugin: plugin.exited())
            rank.announce_exit(status, status == -signal.SIGKILL and self._oom_kills.rose())
            self._check_children()

    def _check_children(self) -> None:
        for child in self.children.values():
            child.check()
        rank = self.children.get("rank")
        while self._roll_calls and not (rank and rank.is_dying):
            self.send(p.RollCallAnswer(self._roll_calls.pop()))
        if self._teardown:
            self._teardown.look()

    def _watch(self, on: bool) -> None:
        if self._waiting:
            self._waiting.stop()
        if on and "rank" in self.children:
            pid = self.children["rank"].pid
            self._waiting = WaitWatch(self.parent, pid, self.world, self._waits)

    def _waits(self, how: str) -> None:
        may_be_saving = how == p.IN_MPI and self.signals.signum and not self.hook.leaving()
        self.send(p.Waiting("" if may_be_saving else how))

    # Ending

    def _terminate_after_survey(self, order: p.Terminate) -> None:
        def terminate() -> None:
            self._terminate(order.replace(patience=max(until - self.loop.now, 0)))

        until = self.loop.now + order.patience
        if self._surveys.is_urgent:
            self.send(p.NeedsTime())
        self._surveys.after_urgent(terminate, order.patience)

    def _terminate(self, order: p.Terminate) -> Teardown:
        if self._teardown:
            return self._teardown
        self.parent.children.reap()
        self._watch(False)
        if self.output:
            self.output.handed_over()  # a served job's, which a stop helper might have needed
        self.activity.decide(None)
        self._hear_everything()
        self.hook.stop_holding()
        parts = self.children, self.world, self.hook, self.output
        after_processes = partial(self._tell_plugins_of_end, order)
        self._teardown = Teardown(self.parent, self.settings, *parts, self.send, after_processes)
        self._call_plugins(lambda plugin: plugin.ending())
        self._teardown.start(order, is_under_srun=self.place.launcher == "slurm")
        return self._teardown

    async def _tell_plugins_of_end(self, order: p.Terminate) -> str:
        async def tell(plugin: RankPlugin) -> None:
            objections.append(await plugin.ended(order))

        objections: list[str] = []
        await self._tell_plugins(tell)
        return max(objections)
