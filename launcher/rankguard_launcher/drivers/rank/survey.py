"""Answering a survey, of processes that may hold the GIL, be blocked in C, or be stopped."""

import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

from rankguard_launcher.drivers.rank.activity import Activity
from rankguard_launcher.drivers.rank.child import Child
from rankguard_launcher.model import protocol as p
from rankguard_launcher.system.procfs import Process
from rankguard_launcher.system.runtime import Runtime
from rankguard_launcher.system.worker import Worker

# Other threads than the main one are read for this long; the answer goes out by the limit.
_BUDGET, _LIMIT, _LOOK_EVERY = 0.3, 0.7, 0.01


class Surveyor:
    def __init__(
        self,
        runtime: Runtime,
        children: dict[str, Child],
        activity: Activity,
        send: Callable[[p.Message], object],
    ) -> None:
        self._runtime, self._loop, self._send = runtime, runtime.loop, send
        self._children, self._activity = children, activity

    def answer(self, order: p.Survey) -> None:
        children = self._children
        families = {role: self._runtime.children.family(c.pid) for role, c in children.items()}
        rank = families.get("rank", [])
        facts = self._activity.facts()
        facts["running"] = "rank" in children and not children["rank"].gone
        facts["stopped"] = any(process.state == "T" for process in rank)

        def send(more: dict[str, Any]) -> None:
            self._send(p.Snapshot(order.number, facts | more))

        if order.stacks:
            self._collect_stacks({"stack": rank, "task_stack": families.get("task", [])}, send)
        else:
            from rankguard_launcher.drivers.rank import usage

            usage.measure(self._loop, [each for one in families.values() for each in one], send)

    def _collect_stacks(
        self, families: dict[str, list[Process]], done: Callable[[dict[str, str]], object]
    ) -> None:
        """One text for each family: its Python stacks, or else the state of its processes."""
        from rankguard_launcher.drivers.rank import stack_text

        texts: dict[str, str] = {}
        hurry_at, give_up_at = time.monotonic() + _BUDGET, self._loop.now + _LIMIT

        def read() -> None:
            for name, family in families.items():
                if self._loop.now < give_up_at:
                    texts[name] = stack_text.of(family, hurry_at)

        def look() -> None:
            if len(texts) < len(families) and self._loop.now < give_up_at:
                self._loop.later(_LOOK_EVERY, look)
                return
            late = "reading it took too long"
            done({n: texts.get(n) or stack_text.states(families[n], late) for n in families})

        self._worker.do(read)
        look()

    @cached_property
    def _worker(self) -> Worker:
        """The interpreter's file may be on a dead server, and its memory in swap."""
        return Worker(self._loop)
