"""Drives rules/ending/: it looks at some descendants again and again, and sends their signals."""

import signal
from collections.abc import Callable, Collection

from rankguard_launcher.model.protocol import Sweep
from rankguard_launcher.rules.ending.ending import Ending
from rankguard_launcher.system import shm
from rankguard_launcher.system.inflight import Inspected, inspect
from rankguard_launcher.system.loop import Timer
from rankguard_launcher.system.procfs import Process
from rankguard_launcher.system.runtime import Runtime


class Ender:
    def __init__(self, runtime: Runtime, rules: Ending) -> None:
        self.rules, self._runtime = rules, runtime
        self.leaving: Callable[[], Collection[int]] = tuple  # the pids on their way out just now
        self.send_term: Callable[[Process], object] = lambda process: process.send(signal.SIGTERM)
        self.on_delay: Callable[[], object] = lambda: None  # some are spared, or slow to die
        self.left: list[str] | None = None  # once it is over: what KILL has not reached
        self._timer = Timer()

    def look(self) -> None:
        """A walk can miss a process whose parent is dying, so we walk until there is no child."""
        if self.left is not None:
            return
        children, loop, rules = self._runtime.children, self._runtime.loop, self.rules
        self._timer.cancel()
        everything = [] if children.are_gone else inspect(children.everything())
        for process, signum in rules.look(loop.now, everything, self.leaving()):
            assert isinstance(process, Inspected)
            self.send_term(process) if signum == signal.SIGTERM else process.send(signum)
        if children.are_gone or rules.gives_up:
            self.left = [str(p) for p in everything if p.state != "Z" and p not in rules.dying]
            return
        if rules.spares_some or rules.dying:
            self.on_delay()
        self._timer = loop.later(rules.pause, self.look)

    async def wait(self) -> list[str]:
        await self._runtime.loop.until(lambda: self.left is not None)
        return self.left or []


async def sweep(runtime: Runtime, order: Sweep, files: Collection[str] = ()) -> list[str]:
    """End all that is left of a launch, and its shared memory. Returns what KILL did not end."""
    children, now = runtime.children, runtime.loop.now
    processes = children.everything()
    files = {*files, *shm.files_of(processes)}
    ender = Ender(runtime, rules := Ending(now, order.grace, now, inspect(processes)))
    rules.death_wait *= order.awaits_deaths
    children.after_reaping = ender.look
    children.reap()
    left = await ender.wait()
    children.bystanders |= {process.pid for process in rules.dying}  # so no later sweep waits
    await shm.remove_once_free(runtime.loop, files, cut_short=not order.is_whole)
    return left + [str(process) for process in rules.dying if order.awaits_deaths]
