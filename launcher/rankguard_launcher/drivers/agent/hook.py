"""What the start-up hook says of Python processes that have begun to exit."""

import contextlib
from collections.abc import Callable
from math import inf
from typing import Any

from rankguard_launcher.drivers.agent.child import Child, LastWords
from rankguard_launcher.drivers.agent.world import World
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.model.symptoms import is_caused_by_peer, is_timeout
from rankguard_launcher.system import procfs
from rankguard_launcher.system.link import Link
from rankguard_launcher.system.runtime import Runtime

_POLL = 0.05
_EXCEPTION_LINES = 5
_TRACEBACK = "Traceback (most recent call last):"


class HookReports:
    def __init__(
        self,
        runtime: Runtime,
        settings: Settings,
        children: dict[str, Child],
        world: World,
        send: Callable[[p.Message], object],
    ) -> None:
        self.on_loading: Callable[[int, list[Any]], object] = lambda *_: None
        self._holds = True  # a failing process is held until the hub knows who failed before it
        self._runtime, self._loop = runtime, runtime.loop
        self._settings, self._children = settings, children
        self._world, self._send = world, send
        self._leaving: dict[procfs.Process, float] = {}  # and since when
        self._written: dict[procfs.Process, int] = {}  # by each of those, at that time
        self._held: list[tuple[Link, str]] = []  # each with its answer
        self._latest: procfs.Process | None = None  # whose failure the hub last heard of
        self._is_hooked = False

    def attach(self, link: Link, pid: int) -> None:
        link.on_message = lambda message: self._hear(link, pid, _unhexed(message))

    def release(self) -> None:
        while self._held:
            link, answer = self._held.pop()
            link.send(answer)

    def stop_holding(self) -> None:
        self._holds = False
        self.release()

    def leaving(self, however_long: bool = False) -> list[int]:
        """The processes that still have time for their threads and exit handlers."""
        oldest = -inf if however_long else self._loop.now - self._settings.stop_timeout
        self._leaving = {each: at for each, at in self._leaving.items() if each.is_alive()}
        self._written = {each: self._written[each] for each in self._leaving}
        return [process.pid for process, at in self._leaving.items() if at > oldest]

    def has_overdue_writer(self) -> bool:
        """Whether one that has had its time has used it to write."""
        in_time = self.leaving()
        overdue = (process for process in self._leaving if process.pid not in in_time)
        families = ((one, procfs.with_descendants([one])) for one in overdue)
        return any(
            sum(each.written() for each in kin) > self._written[one] for one, kin in families
        )

    def guess(self) -> None:
        """At the launcher's barrier: is this a Python without our hook, that an exception ended?"""
        child = self._children["rank"]
        if self._is_hooked:
            return
        _, found, rest = child.last_lines(200).rpartition(_TRACEBACK)
        ends = [line for line in rest.split("\n") if line[:1].strip()]  # the exception's own
        family = self._runtime.children.family(child.pid)
        if found and 0 < len(ends) <= _EXCEPTION_LINES and any(map(_has_shut_down, family)):
            how, detail = f"raised {ends[0][:300]}", found + rest
            self._send(
                p.Failing(1, how, detail, is_caused_by_peer(1, detail), own=False, told=False)
            )

    def _hear(self, link: Link, pid: int, message: list[Any]) -> None:
        answer = "go"
        match message:
            case ["world", size, vendor]:
                self._is_hooked = True
                if not self._world.joined(size, vendor, self._is_command(pid)):
                    return
            case ["answers", _]:
                self._world.can_answer.add(pid)
            case ["returned", _]:
                self._world.answers.hear(self._loop.now)
            case ["misfit", library, why]:
                self._send(p.AdapterFailed(library, why))
            case ["raised", how, traceback]:
                self._send(p.ServerRaised(how, traceback))
            case ["imported", _]:
                self._send(p.Imported())
            case ["began" | "loaded" | "cold", *_] if self._is_command(pid):
                self.on_loading(pid, message)
            case ["leaving", _]:
                self._note(pid)
            case ["failing", code, how, traceback, batch, in_world]:
                words = LastWords(pid, code, how, traceback, batch or None, bool(in_world))
                answer = "victim" if is_caused_by_peer(code, traceback) else answer
                if self._fail(words) and self._holds:
                    self._held.append((link, answer))
                    return
        link.send(answer)

    def _is_command(self, pid: int) -> bool:
        command = self._children.get(self._settings.command_role)
        return bool(command and command.pid == pid)

    def _note(self, pid: int) -> procfs.Process | None:
        self.leaving()
        if process := procfs.find(pid):
            self._leaving[process], self._written[process] = self._loop.now, process.written()
        return process

    def _fail(self, words: LastWords) -> bool:
        """True if the hub has been told that the rank is failing."""
        process, child = self._note(words.pid), self._owner(words.pid)
        if not process or not child:
            return False
        child.hear(words)
        own, how = words.pid == child.pid, words.how or f"exited with {words.code}"
        if child.role == "task" and own:
            child.announce(words.code, how, words.traceback, batch=words.batch)
        if child.role != "rank" or child.status is not None or not (own or words.in_world):
            return False
        detail = words.traceback or child.last_lines()
        by_peer, timed_out = is_caused_by_peer(words.code, detail), is_timeout(detail)
        self._send(p.Failing(words.code, how, detail, by_peer, own, timed_out=timed_out))
        self._latest = process
        if not own:
            self._await_exit(process)
        return True

    def _owner(self, pid: int) -> Child | None:
        process = procfs.find(pid)
        while process and process.parent != self._runtime.children.pid:
            process = procfs.find(process.parent)
        tops = (process.pid, process.group) if process else ()
        return next((child for child in self._children.values() if child.pid in tops), None)

    def _await_exit(self, process: procfs.Process) -> None:
        if process.is_alive():
            self._loop.later(_POLL, lambda: self._await_exit(process))
        elif process is self._latest:
            self._send(p.WrapperWentOn())


def _has_shut_down(process: procfs.Process) -> bool:
    """Python is gone by the time that mpi4py calls MPI_Finalize for it."""
    from rankguard_launcher.system import cpython

    with contextlib.suppress(cpython.Unreadable):
        return not any(stack.frames for stack in cpython.stacks(process.pid))
    return False


def _unhexed(message: list[Any]) -> list[Any]:
    verb, *words = message
    return [verb, *(bytes.fromhex(w).decode() if isinstance(w, str) else w for w in words)]
