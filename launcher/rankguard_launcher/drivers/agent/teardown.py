"""A rank's end, from the hub's order to the word that nothing is left: processes, then output."""

import signal
from collections.abc import Awaitable, Callable
from math import inf

from rankguard_launcher.drivers.agent.child import Child
from rankguard_launcher.drivers.agent.hook import HookReports
from rankguard_launcher.drivers.agent.output import Output
from rankguard_launcher.drivers.agent.waiting import WaitWatch
from rankguard_launcher.drivers.agent.world import World
from rankguard_launcher.drivers.ending import Ender
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import text
from rankguard_launcher.model.settings import SHORT_GRACE, Settings
from rankguard_launcher.rules.ending.ending import DEATH_WAIT, Ending
from rankguard_launcher.rules.ending.leftovers import SETTLE, AfterFailure, Outcome
from rankguard_launcher.rules.ending.saves import Saves
from rankguard_launcher.rules.waiting import STUCK_FOR
from rankguard_launcher.system import mainthread, shm
from rankguard_launcher.system.inflight import inspect
from rankguard_launcher.system.parent_link import Parent
from rankguard_launcher.system.procfs import Process

_SHORTEST_READER_WAIT = 0.5
_ASK_EVERY = 1.0
_SAY_DYING_AFTER, _ASK_FOR_PLUGINS_AFTER = 5.0, 0.1


class Teardown:
    def __init__(
        self,
        runtime: Parent,
        settings: Settings,
        children: dict[str, Child],
        world: World,
        hook: HookReports,
        output: Output | None,
        send: Callable[[p.Message], object],
        after_processes: Callable[[], Awaitable[str]],
    ) -> None:
        """`after_processes` is the plugins' turn. It gives the reason if the host is unusable."""
        self._after_processes = after_processes
        self._runtime, self._settings, self._children = runtime, settings, children
        self._world, self._hook, self._send = world, hook, send
        self._output, self._loop = output, runtime.loop
        self._ending: Ender | None = None
        self._waiting: WaitWatch | None = None
        self._asked_at, self._says_dying_at = -inf, inf
        self._is_read = self._has_cut = False

    def start(self, order: p.Terminate, is_under_srun: bool) -> None:
        now = self._loop.now
        self._finalized = order.finalized and self._world.uses_mpi
        self._is_patient = order.has_succeeded  # until a signal comes, or the hub is lost
        self._reader_has_until = now + (0 if order.stalled else order.patience)
        self._succeeded = all(child.status == 0 for child in self._children.values())
        for child in self._children.values():
            child.ours = child.ours or not child.is_dying
        self._world.note_shared_memory()
        deadline = now + order.patience
        if not (order.has_succeeded and self._succeeded):
            self._end(deadline, AfterFailure(now, deadline, may_compute=self._succeeded))
        elif self._runtime.children.are_gone:
            self._end(deadline)
        else:
            self._loop.start(self._await_leftovers(is_under_srun))

    def look(self) -> None:
        if self._ending:
            self._ending.look()

    def stop_waiting(self) -> None:
        """For the leftovers and the reader of a job that had succeeded."""
        if self._is_patient:
            self._is_patient, self._reader_has_until = False, 0

    def shorten_grace(self) -> None:
        self.stop_waiting()
        now = self._loop.now
        (self._ending or self._end(now)).rules.shorten_grace(now, self._settings.cut_off_grace)
        self.look()

    def kill(self) -> None:
        self._is_patient, self._reader_has_until = False, 0
        (self._ending or self._end(self._loop.now)).rules.kill(self._loop.now)
        self.look()

    async def _await_leftovers(self, is_under_srun: bool) -> None:
        from rankguard_launcher.drivers.agent import leftovers

        timeout = self._settings.stop_timeout
        streams = self._output.awaited if self._output else set()
        launcher = leftovers.Launcher(streams)
        if is_under_srun:
            groups = {child.pid for child in self._children.values()}
            launcher = await leftovers.srun(self._runtime, streams, groups)
        outcome = await leftovers.wait(
            self._runtime, timeout, launcher, lambda: not self._is_patient, self._send
        )
        self._has_cut = outcome is Outcome.CUT
        if not self._ending:
            self._send(p.NeedsTime(needs=timeout))  # filters have that, once their input ends
            self._end(self._loop.now + timeout)

    def _end(self, deadline: float, leftovers: AfterFailure | None = None) -> Ender:
        runtime, settings, now = self._runtime, self._settings, self._loop.now
        roots = [child.pid for child in self._children.values() if child.status is None]
        running = [process for pid in roots for process in runtime.children.family(pid)]
        # A served job has one deadline for everything.
        self._saves = Saves(now, until=now + (0 if settings.serve else settings.checkpoint_timeout))
        if self._hook.has_overdue_writer():
            self._saves.expect(now)
        parts = inspect(running), leftovers, self._saves
        rules = Ending(now, settings.term_grace, deadline, *parts, runtime.input_name)
        self._ending = ending = Ender(runtime, rules)
        ending.leaving, ending.send_term = self._leaving, self._send_term
        ending.on_delay = self._note_delay
        self._watch_timer = self._loop.later(SHORT_GRACE - STUCK_FOR, self._kill_once_stuck)
        ending.look()
        self._loop.start(self._finish(ending))
        return ending

    def _send_term(self, process: Process) -> None:
        """A built-in server survives TERM and reports it, and then gets KILL at once.

        It would not report a TERM that landed on a native thread, and so would stay for the whole
        grace. MPI_Init blocks TERM while it makes threads, so a server that is starting gets KILL.
        """
        if self._output:
            self._output.rescue(process)
        rank = self._children.get("rank")
        if rank and rank.is_built_in and rank.status is None and process.pid == rank.pid:
            mainthread.send(process, signal.SIGTERM)
        else:
            process.send(signal.SIGTERM)

    def _leaving(self) -> list[int]:
        """Not a program that waits for its peers, since those will not come."""
        rank = self._children.get("rank")
        pids = self._hook.leaving(however_long=self._saves.go_on(self._loop.now))
        if not rank or rank.status is not None:
            return pids
        if self._finalized:
            pids.append(rank.pid)
        if pids:
            self._watch(rank)
        in_vain = self._world.at_barrier and not self._finalized
        if in_vain or self._is_stuck:
            ranks = {process.pid for process in self._runtime.children.family(rank.pid)}
            return [pid for pid in pids if pid not in ranks]
        return pids

    def _kill_once_stuck(self) -> None:
        """A rank that handles TERM has no use for its grace while it waits for a dead peer."""
        rank = self._children.get("rank")
        if self._ending and rank and self._world.uses_mpi and not self._settings.serve:
            self._watch(rank)
            if self._is_stuck:
                self._ending.rules.kill_those_that_had_term(self._loop.now)
            self._watch_timer = self._loop.later(STUCK_FOR / 10, self._kill_once_stuck)

    def _watch(self, rank: Child) -> None:
        if self._world.uses_mpi and not self._waiting:
            self._waiting = WaitWatch(self._runtime, rank.pid, self._world, lambda _: None)

    @property
    def _is_stuck(self) -> bool:
        return bool(self._waiting and self._loop.now >= self._waiting.rules.stuck_at)

    def _note_delay(self) -> None:
        now, dying = self._loop.now, self._ending.rules.dying if self._ending else []
        self._ask_for_time(is_open_ended=bool(dying))
        if dying and now >= self._says_dying_at > -inf:
            self._says_dying_at = -inf
            who, most = text.some([*map(str, dying)]), text.duration(DEATH_WAIT)
            self._send(p.Warn("dying", f"{who} was killed. Waiting up to {most} for it to exit"))
        elif dying:
            self._says_dying_at = min(self._says_dying_at, now + _SAY_DYING_AFTER)

    def _ask_for_time(self, is_open_ended: bool = False) -> None:
        now = self._loop.now
        needs = SETTLE if is_open_ended or self._saves.go_on(now) else 0
        if self._asked_at == -inf or (needs and now >= self._asked_at + _ASK_EVERY):
            self._asked_at = now
            self._send(p.NeedsTime(needs))

    async def _let_plugins_finish(self) -> str:
        async def finish() -> None:
            answers.append(await self._after_processes())

        answers: list[str] = []
        self._loop.start(finish())
        while not await self._loop.until(lambda: answers, _ASK_FOR_PLUGINS_AFTER):
            self._ask_for_time(is_open_ended=True)
        return answers[0]

    async def _finish(self, ender: Ender) -> None:
        """The reader's time and the shared memory's run side by side, within the hub's wait."""
        left, ending = await ender.wait(), ender.rules
        loop, emptied_at = self._loop, self._loop.now
        self._watch_timer.cancel()
        if self._waiting:
            self._waiting.stop()
        self._world.rank_is_gone()
        flush = self._output.flush if self._output else self._runtime.stderr.when_idle
        flush(self._note_read)
        stuck, waited = tuple(map(str, ending.dying)), text.duration(ending.death_wait)
        unusable = await self._let_plugins_finish()
        if stuck:
            unusable = f"{text.some(stuck)} had not exited {waited} after SIGKILL"
        patience = 0 if left or stuck else shm.LINGER
        in_doubt = await self._world.remove_shared_memory(patience, self._ask_for_time)
        if not self._is_read:
            self._ask_for_time()
        await loop.until(lambda: self._is_read, emptied_at + _SHORTEST_READER_WAIT - loop.now)
        while self._is_patient and not self._is_read:
            self._send(p.NeedsTime(needs=SETTLE, is_unfinished=True))
            await loop.until(lambda: self._is_read or not self._is_patient, _ASK_EVERY)
        await loop.until(
            lambda: self._is_read or self._reader_has_until <= loop.now,  # `kill` takes it away
            self._reader_has_until - loop.now,
        )
        cut = ending.strays if self._has_cut else ending.cut
        names = {"ended": tuple(map(str, ending.strays)), "cut": tuple(map(str, cut))}
        clean = p.CleanedUp(left, not self._is_read, tuple(in_doubt))
        self._send(clean.replace(**names, stuck=stuck, unusable=unusable))

    def _note_read(self) -> None:
        self._is_read = True
