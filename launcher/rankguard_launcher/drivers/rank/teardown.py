"""A rank's end, from the hub's order to the word that nothing is left: processes, then output."""

import signal
from collections.abc import Callable
from math import inf

from rankguard_launcher.drivers.rank.child import Child
from rankguard_launcher.drivers.rank.hook import HookReports
from rankguard_launcher.drivers.rank.output import Output
from rankguard_launcher.drivers.rank.waiting import Waiting
from rankguard_launcher.drivers.rank.world import World
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.system import mainthread, shm
from rankguard_launcher.system.ending import Ending
from rankguard_launcher.system.inflight import Leftovers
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
        server: Child | None,
        send: Callable[[p.Message], object],
    ) -> None:
        """`server` is the one among the children that is our built-in server."""
        self._runtime, self._settings, self._children = runtime, settings, children
        self._world, self._hook, self._send = world, hook, send
        self._output, self._server = output, server
        self._waiting: Waiting | None = None
        self._stuck_at = inf
        self._has_asked = self._is_read = False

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
        self._ending.send_term = self._send_term
        self._ending.on_spare, self._ending.on_cut = self._ask_for_time, self._cut
        self._ending.on_empty = lambda left: runtime.loop.start(self._finish(left))
        self.look()

    def look(self) -> None:
        self._ending.look()

    def kill(self) -> None:
        self._reader_has_until = 0
        self._ending.kill()

    def _send_term(self, process: Process) -> None:
        if self._output:
            self._output.rescue(process)
        if self._server and self._server.status is None and process.pid == self._server.pid:
            mainthread.send(process, signal.SIGTERM)
        else:
            process.send(signal.SIGTERM)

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

    async def _finish(self, left: list[Process]) -> None:
        """The reader's time and the shared memory's run side by side, within the hub's wait."""
        loop, emptied_at = self._runtime.loop, self._runtime.loop.now
        if self._waiting:
            self._waiting.stop()
        self._world.rank_is_gone()
        flush = self._output.flush if self._output else self._runtime.stderr.when_idle
        flush(self._note_read)
        patience = 0 if left else shm.LINGER
        in_doubt = await self._world.remove_shared_memory(patience, self._ask_for_time)
        if not self._is_read:
            self._ask_for_time()
        await loop.until(lambda: self._is_read, emptied_at + _SHORTEST_READER_WAIT - loop.now)
        await loop.until(
            lambda: self._is_read or self._reader_has_until <= loop.now,  # `kill` takes it away
            self._reader_has_until - loop.now,
        )
        self._send(p.Clean(list(map(str, left)), not self._is_read, tuple(in_doubt)))

    def _note_read(self) -> None:
        self._is_read = True
