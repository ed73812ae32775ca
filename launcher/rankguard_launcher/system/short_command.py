"""Short commands, such as a probe or squeue, run with a time limit while the loop goes on."""

import os
import re
import signal
from collections.abc import Callable, Mapping, Sequence

from rankguard_launcher.model import codes
from rankguard_launcher.system.loop import Timer
from rankguard_launcher.system.runtime import Runtime
from rankguard_launcher.system.tap import Tap, last_lines

Answer = tuple[int | None, str]  # the exit status, or None if it was late; and its last output


def start(
    runtime: Runtime,
    argv: Sequence[str],
    environ: Mapping[str, str],
    timeout: float,
    on_answer: Callable[[Answer], object],
    lines: int = 10,
) -> Callable[[], object]:
    """Call back once, when the command has exited. What it leaves in its group is killed.

    Returns a way to kill it sooner.
    """
    late, timer = False, Timer()

    def kill() -> None:
        for process in runtime.children.family(pid):
            process.send(signal.SIGKILL)

    def expire() -> None:
        nonlocal late, timer
        late = True
        kill()
        timer = runtime.loop.later(0.5, lambda: answer(0))  # as on a GPU that has hung

    def answer(status: int) -> None:
        if not answered:
            answered.append(True)
            timer.cancel()
            kill()
            output = last_lines(tap.tail(), lines)
            tap.close()
            on_answer((None if late else status, output))

    answered: list[bool] = []
    tap = Tap(runtime.loop, kept=max(lines, 100) * 200)
    try:
        fds = {0: runtime.null, 1: tap.writing, 2: tap.writing}
        pid = runtime.children.spawn(argv, environ, answer, fds)
    except OSError as error:
        tap.close()
        problem = f"cannot run {argv[0]}: {error.strerror}"
        runtime.loop.soon(lambda: on_answer((codes.NOT_FOUND, problem)))
        return lambda: None
    finally:
        os.close(tap.writing)
    timer = runtime.loop.later(timeout, expire)
    return lambda: None if answered else kill()


async def run(
    runtime: Runtime,
    argv: Sequence[str],
    environ: Mapping[str, str],
    timeout: float,
    lines: int = 10,
) -> Answer:
    answers: list[Answer] = []
    start(runtime, argv, environ, timeout, answers.append, lines)
    await runtime.loop.until(lambda: answers)
    return answers[0]


async def find(runtime: Runtime, argv: Sequence[str], pattern: str) -> re.Match[str] | str:
    """What a query prints, or why it has not printed that."""
    status, output = await run(runtime, argv, os.environ, timeout=30, lines=5000)
    if status == 0 and (found := re.search(pattern, output, re.M)):
        return found
    return output.rpartition("\n")[2] or f"{argv[0]} did not answer"
