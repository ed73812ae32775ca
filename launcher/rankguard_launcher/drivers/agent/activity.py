"""What this rank's programs say of their own progress: heartbeats, steps and phases."""

import time
from collections.abc import Callable
from typing import Any

from rankguard._wire import board, memfd
from rankguard._wire.board import (
    BEATS,
    BUSY,
    GATE,
    MOVED,
    NO_STEP,
    QUEUED,
    STEP,
    STOP_AT,
    WHEN,
    WORK,
)
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.system.link import Link
from rankguard_launcher.system.loop import Loop, Timer

# Changes of phase are sent as they happen, up to a burst. Past that they are sampled.
_PHASE_BURST, _PHASES_PER_SECOND = 500, 10
_MAX_OPEN_PHASES = 10_000
_NAMES_SENT = 32


class Program:
    def __init__(self, pid: int, role: str, board: memoryview) -> None:
        self.pid, self.board = pid, board
        self.of_task = role == "task"
        self.dismissed = False  # told to stop by its own parent, while the job goes on
        self.polls = False  # it has called should_stop()


class Activity:
    def __init__(self, loop: Loop, settings: Settings, send: Callable[[p.Message], object]) -> None:
        self.programs: list[Program] = []
        self._loop, self._settings, self._send = loop, settings, send
        self._gate, self._stop_at, self._task_stops_at = board.OPEN, NO_STEP, NO_STEP
        self._gone_beats = self._gone_work = self._gone_queued = 0
        self._gone_step = NO_STEP
        self._started = time.monotonic_ns()
        self._phases: dict[tuple[Program, int], tuple[str, float | None]] = {}
        self._phases_sent = p.Phases([], None)
        self._allowance, self._allowed_at = float(_PHASE_BURST), loop.now
        self._phase_timer = Timer()

    def attach(
        self, link: Link, pid: int, role: str, otherwise: Callable[[Any], object] = lambda _: None
    ) -> None:
        fd = memfd.create("rankguard-board")
        program = Program(pid, role, board.view(fd))
        program.board[STEP] = NO_STEP
        self.programs.append(program)
        self._post_gate()
        link.on_message = lambda message: self._hear(program, message, otherwise)
        link.on_close = lambda: self._detach(program)
        link.send([self._settings.exit_every_steps], [fd])

    def freeze(self) -> None:
        self._gate = board.FROZEN
        self._post_gate()

    def decide(self, step: int | None) -> None:
        """The task need not count what the ranks count, so it has a step of its own."""
        if self._gate != board.DECIDED and (latest := self.step(of_task=True)) is not None:
            self._task_stops_at = latest + 1
        self._gate, self._stop_at = board.DECIDED, NO_STEP if step is None else step
        self._post_gate()

    def dismiss(self, pid: int) -> None:
        for program in self.programs:
            program.dismissed |= program.pid == pid
        self._post_gate()

    def step(self, of_task: bool = False) -> int | None:
        steps = (program.board[STEP] for program in self.programs if program.of_task == of_task)
        step = max(steps, default=NO_STEP)
        return None if step == NO_STEP else step

    def highest_step(self) -> int | None:
        step = max([self._gone_step, *(program.board[STEP] for program in self.programs)])
        return None if step == NO_STEP else step

    def facts(self) -> dict[str, Any]:
        own = [program for program in self.programs if not program.of_task]
        latest = max([self._started, *(program.board[WHEN] for program in self.programs)])
        return {
            "beats": sum(program.board[BEATS] for program in own),
            "step": self.step(of_task=self.step() is None),
            "quiet_for": (time.monotonic_ns() - latest) / 1e9,
            "phase": next(reversed(self._phases.values()), (None,))[0],
        }

    def beats(self) -> int:
        return self._gone_beats + self._sum(BEATS)

    def work(self) -> tuple[int, bool, int]:
        """The batches done; whether one waits or runs; and the pieces of values moved."""
        is_busy = self._sum(BUSY) > 0 or self._gone_queued + self._sum(QUEUED) > 0
        return self._gone_work + self._sum(WORK), is_busy, self._sum(MOVED)

    def _sum(self, slot: int) -> int:
        return sum(program.board[slot] for program in self.programs)

    def _hear(self, program: Program, message: Any, otherwise: Callable[[Any], object]) -> None:
        match message:
            case ["polls"]:
                program.polls = True
            case ["heeded"]:
                if not program.dismissed:
                    self._send(p.NoticeHeeded())
            case ["notice", reason]:
                self._send(p.Noticed(reason))
            case ["enter", number, name, timeout]:
                if len(self._phases) < _MAX_OPEN_PHASES:
                    self._phases[program, number] = name, timeout
                self._report_phases()
            case ["leave", number]:
                self._phases.pop((program, number), None)
                self._report_phases()
            case _:
                otherwise(message)

    def _detach(self, program: Program) -> None:
        self.programs.remove(program)
        self._gone_beats += program.board[BEATS]
        self._gone_step = max(self._gone_step, program.board[STEP])
        self._gone_work += program.board[WORK]
        self._gone_queued += program.board[QUEUED]
        program.board.release()  # the mapping holds a descriptor
        self._phases = {key: phase for key, phase in self._phases.items() if key[0] is not program}
        self._report_phases()

    def _post_gate(self) -> None:
        for program in self.programs:
            stop_at = self._task_stops_at if program.of_task else self._stop_at
            program.board[STOP_AT] = NO_STEP if program.dismissed else stop_at
            program.board[GATE] = board.DECIDED if program.dismissed else self._gate

    def _report_phases(self) -> None:
        if self._phase_timer.callback:
            return
        earned = (self._loop.now - self._allowed_at) * _PHASES_PER_SECOND
        self._allowance = min(self._allowance + earned, _PHASE_BURST)
        self._allowed_at = self._loop.now
        if self._allowance < 1:
            self._phase_timer = self._loop.later(1 / _PHASES_PER_SECOND, self._sample_phases)
        else:
            self._send_phases(unless_same=True)

    def _sample_phases(self) -> None:
        self._phase_timer.cancel()
        self._send_phases(unless_same=False)  # they did change, which restarts the stall clock

    def _send_phases(self, unless_same: bool) -> None:
        phases = list(self._phases.values())
        timeout = next((timeout for _, timeout in reversed(phases) if timeout), None)
        names = list(dict.fromkeys(name for name, _ in reversed(phases)))[:_NAMES_SENT]
        message = p.Phases(names[::-1], timeout)
        if message != self._phases_sent or not unless_same:
            self._allowance -= 1
            self._phases_sent = message
            self._send(message)
