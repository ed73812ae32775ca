"""Getting a rank's stacks by a deadline, while the loop goes on."""

import signal
import time

from rankguard_launcher.drivers.agent.processes import Processes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.observe.stacks import python
from rankguard_launcher.rules.hang.stacks import has_frames
from rankguard_launcher.system.background import Background
from rankguard_launcher.system.procfs import Process

Texts = dict[str, str]
Families = dict[str, list[Process]]  # by the name of the fact that is to hold their stack
_OTHER_THREADS_WAIT = 0.3  # past this, only main threads are read
_HANDLER_WAIT = 0.25  # the longest that a program that is to save waits for its TERM


class Reader:
    def __init__(self, of: Processes) -> None:
        self._of, self._loop = of, of.loop
        self._background = Background(
            self._loop
        )  # a file may be on a dead server, and memory in swap
        self._earlier: Texts = {}
        self._earlier_at = 0.0

    def families(self) -> Families:
        return {"stack": self._of.family("rank"), "task_stack": self._of.family("task")}

    async def on_request(self, purpose: str, deadline: float) -> Texts:
        families = self.families()
        texts = await self.of_python(families, deadline)
        for name in texts if purpose == p.NATIVE else ():
            texts[name] = await self.with_native(families[name], texts[name], purpose, deadline)
        return texts

    async def remember(self) -> None:
        if not self._background.backlog:
            texts = await self.of_python(self.families(), self._loop.now + 5, 0)
            if any(map(has_frames, texts.values())):
                self._earlier, self._earlier_at = texts, self._loop.now

    async def before_signal(self, deadline: float) -> Texts:
        families, rank = self.families(), self._of.children.get("rank")
        everyone = [process for family in families.values() for process in family]
        may_save = any(process.has("SigCgt", signal.SIGTERM) for process in everyone)
        deadline = self._loop.now + _HANDLER_WAIT if may_save else deadline
        texts = await self.of_python(families, deadline, _HANDLER_WAIT / 5)
        for name, stack in self._earlier.items():
            if has_frames(stack) and not has_frames(texts[name]):
                texts[name] = f"{stack}\n\nas read {self._loop.now - self._earlier_at:.1f} s before"
        if rank and rank.output and rank.output.is_native and not may_save:
            texts["stack"] = await self.with_native(
                everyone, texts["stack"], p.BEFORE_TERM, deadline
            )
        return texts

    async def of_python(
        self, families: Families, deadline: float, for_others: float = _OTHER_THREADS_WAIT
    ) -> Texts:
        """One text for each family: its Python stacks, or else the state of its processes."""
        texts: Texts = {}
        hurry_at = time.monotonic() + for_others

        def read() -> None:
            for name, family in families.items():
                if self._loop.now < deadline:
                    texts[name] = python.of(family, hurry_at)

        self._background.do(read)
        await self._loop.until(lambda: len(texts) == len(families), deadline - self._loop.now)
        late = "reading it took too long"
        return {n: texts.get(n) or python.states(family, late) for n, family in families.items()}

    async def with_native(
        self, family: list[Process], text: str, purpose: str, deadline: float
    ) -> str:
        """The native stack in front of the text, or after it why there is none."""
        from rankguard_launcher.observe.stacks import native

        try:
            stack = await native.stacks(self._of.parent, family, purpose, deadline)
        except native.NoStack as why:
            return f"{text}\n\nno native stack: {why}"
        return f"{stack}\n\n{text}".strip() if has_frames(text) else stack or text
