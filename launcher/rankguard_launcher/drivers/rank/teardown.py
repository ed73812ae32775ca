"""A rank's end, from the hub's order to the word that nothing is left: processes, then output."""

from collections.abc import Callable
from math import inf

from rankguard_launcher.drivers.rank.child import Child
from rankguard_launcher.drivers.rank.hook import HookReports
from rankguard_launcher.drivers.rank.output import Output
from rankguard_launcher.drivers.rank.waiting import Waiting
from rankguard_launcher.drivers.rank.world import World
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.system.ending import Ending
from rankguard_launcher.system.inflight import Leftovers
from rankguard_launcher.system.loop import Timer
from rankguard_launcher.system.procfs import Process
from rankguard_launcher.system.runtime import Runtime

_SHORTEST_READER_WAIT = 0.5
_STUCK_FOR = 2.0  # in MPI; an exit handler may pass through it, but its peers are being ended


class Teardown:
    def __init__(
        self,
        runtime: Runtime,
        settings: Settings,
        children: dict[str, Child],
        world: World,
        hook: HookReports,
        output: Output | None,
        send: Callable[[p.Message], object],
    ) -> None:
        self._runtime, self._settings, self._children = runtime, settings, children
        self._world, self._hook, self._send = world, hook, send
        self._output = output
        self._waiting: Waiting | None = None
        self._stuck_at = inf
        self._reader_timer = Timer()
        self._left: list[str] = []
        self._in_doubt: list[str] = []
        self._has_asked = self._is_over = False

    def start(self, order: p.Terminate) -> None:
        runtime, now = self._runtime, self._runtime.loop.now
        self._finalized = order.finalized and self._world.dialled
        self._reader_has_until = now + (0 if order.stalled else order.patience)
        running = [child for child in self._children.values() if child.status is None]
        for child in self._children.values():
            child.ours = child.ours or not child.is_dying
        everything = runtime.children.everything()
        self._world.note_shared_memory(everything)
        doomed = [process for child in running for process in runtime.children.family(child.pid)]
        grace, deadline = self._settings.term_grace, now + order.patience
        succeeded = all(child.status == 0 for child in self._children.values())
        output = self._output
        # A launcher waits for whatever holds a rank's output.
        awaited = output.is_held_by if output and succeeded else lambda _: False
        leftovers = Leftovers(now, deadline, may_compute=succeeded, awaited=awaited)
        self._ending = Ending(runtime, grace, deadline, doomed, self._leaving, leftovers)
        if output:
            self._ending.before_term = output.rescue
        self._ending.on_spare, self._ending.on_cut = self._ask_for_time, self._cut
        self._ending.on_empty = self._await_reader
        self.look()

    def look(self) -> None:
        self._ending.look()

    def kill(self) -> None:
        self._reader_has_until = 0
        self._ending.kill()
        if self._reader_timer.callback:
            self._finish(output_lost=True)

    def _leaving(self) -> list[int]:
        """Not a program that waits for its peers, since those will not come."""
        rank, pids = self._children.get("rank"), self._hook.leaving()
        if not rank or rank.status is not None:
            return pids
        if self._finalized:
            pids.append(rank.pid)
        if pids and self._world.dialled and not self._waiting:
            self._waiting = Waiting(self._runtime, rank.pid, self._world, self._waits)
        in_vain = self._world.at_barrier and not self._finalized
        if in_vain or self._runtime.loop.now >= self._stuck_at:
            ranks = {process.pid for process in self._runtime.children.family(rank.pid)}
            return [pid for pid in pids if pid not in ranks]
        return pids

    def _waits(self, how: str) -> None:
        is_blocked = how in (p.IN_MPI, p.AT_BARRIER)
        self._stuck_at = self._runtime.loop.now + _STUCK_FOR if is_blocked else inf

    def _ask_for_time(self) -> None:
        if not self._has_asked:
            self._has_asked = True
            self._send(p.Finishing())

    def _cut(self, processes: list[Process]) -> None:
        names = ", ".join(dict.fromkeys(process.name for process in processes))
        self._runtime.say(f"ending what was still at work when --stop-timeout ran out: {names}")

    def _await_reader(self, left: list[Process]) -> None:
        runtime = self._runtime
        self._left = [str(process) for process in left]
        if self._waiting:
            self._waiting.stop()
        self._in_doubt = self._world.rank_is_gone()
        wait = max(self._reader_has_until - runtime.loop.now, _SHORTEST_READER_WAIT)
        self._reader_timer = runtime.loop.later(wait, lambda: self._finish(output_lost=True))
        flush = self._output.flush if self._output else runtime.stderr.when_idle
        flush(lambda: self._finish(output_lost=False))
        if not self._is_over:
            self._ask_for_time()

    def _finish(self, output_lost: bool) -> None:
        if not self._is_over:
            self._is_over = True
            self._reader_timer.cancel()
            self._send(p.Clean(self._left, output_lost, tuple(self._in_doubt)))
