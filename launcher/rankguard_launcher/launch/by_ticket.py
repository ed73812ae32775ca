"""An agent that finds its hub by a ticket: one that it has inherited, or one in a file."""

import errno
import os
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NoReturn

from rankguard_launcher.drivers.agent.agent import Agent
from rankguard_launcher.drivers.agent.supervisor import Supervisor
from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sites import tickets
from rankguard_launcher.system import background, forks
from rankguard_launcher.system.runtime import Runtime

Source = str | Callable[[], Awaitable[str]]  # a ticket, or the way to read one

_NOT_SHARED_AFTER = 10
_LAST_CALL = 0.5  # for a ticket that was read just as the time ran out
_SIGNALLED_WAIT = 3  # to pass the signal on, so that the other ranks end too

_IN_FRONT = "the rankguard command that started the job"


def main(listener: int, ticket: str = "", is_our_launch: bool = False) -> NoReturn:
    """With a ticket it is a fork of the hub, and otherwise a task has started it."""
    _Agent(listener, ticket, is_our_launch).run()


class _Agent(Agent):
    def __init__(self, listener: int, ticket: str, is_our_launch: bool) -> None:
        # An mpiexec of our choosing must not keep from the ranks what the user gave to us.
        self._inherited = forks.inheritable() if is_our_launch else None
        super().__init__(listener, is_of_a_task=not ticket)
        self._is_looking = False
        if ticket:
            self._look(ticket, _IN_FRONT)

    def arrive(self, supervisor: Supervisor) -> None:
        if self._inherited is not None:
            supervisor.parent.inherit(self._inherited)
            supervisor.parent.signals.ignored = forks.IGNORED
        if not self._is_looking:
            whom = "the first host" if supervisor.place.host else _IN_FRONT
            self._look(supervisor.ticket, whom)

    def _look(self, ticket: str, whom: str) -> None:
        async def find() -> socket.socket:
            if not ticket:
                problem = f"the launcher must pass the variable {tickets.VARIABLE} to ranks"
                raise Refusal(problem, codes.CANNOT_START)
            return await call_hub(self.runtime, ticket, tickets.timeout_of(ticket), whom)

        self._is_looking = True
        self.loop.start(self.look_for_hub(find))


async def call_hub(
    runtime: Runtime, source: Source, timeout: float, whom: str, advice: str = ""
) -> socket.socket:
    """A ticket from a file may be stale, so it is read anew. Raises Refusal."""
    loop, pause, patience = runtime.loop, 0.002, 2.0
    started, code, problem, ticket = loop.now, codes.TIMED_OUT, "", ""
    deadline = started + timeout
    while loop.now < deadline:
        try:
            ticket = source if isinstance(source, str) else await source()
            time_left = min(patience, max(deadline - loop.now, _LAST_CALL))
            return await background.call(
                loop, partial(tickets.dial, ticket, time_left), 2 * patience
            )
        except FileNotFoundError:
            # A hub that gives up withdraws its ticket. Why we did not get through still holds.
            problem = problem if ticket and problem else os.strerror(errno.ENOENT)
            if advice and not ticket and loop.now > started + _NOT_SHARED_AFTER:
                runtime.say(advice)
                advice = ""
        except OSError as error:
            problem = error.strerror or str(error)
            if isinstance(error, TimeoutError):
                patience *= 2  # the hub may only be busy with thousands of others
            elif ticket is source and isinstance(error, ConnectionRefusedError):
                code = codes.CANNOT_START
                break
        # Spread out, so that thousands of hosts do not ask the file server in step.
        pause = min(pause * 1.3, 1.0)
        await loop.sleep(pause * (0.5 + os.urandom(1)[0] / 255))
        if (event := runtime.ending()) and code == codes.TIMED_OUT:
            code = 128 + event.signum if isinstance(event, p.Signalled) else codes.LOST
            deadline = min(deadline, loop.now + _SIGNALLED_WAIT)
    hint = advice if problem == os.strerror(errno.ENOENT) else "Check the firewall and --interface."
    message = f"{socket.gethostname()} could not reach {whom}: {problem}. {hint}"
    raise Refusal(message.strip() if code in (codes.TIMED_OUT, codes.CANNOT_START) else "", code)
