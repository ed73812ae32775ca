"""How a supervisor comes to its hub: by an inherited ticket, or by one in the state folder."""

import errno
import os
import socket
import sys
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn

from rankguard._wire import net
from rankguard_launcher import __version__
from rankguard_launcher.drivers.rank.supervisor import Supervisor
from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sites import placement, tickets
from rankguard_launcher.system.link import line
from rankguard_launcher.system.runtime import Runtime, write_to_stderr

Source = str | Callable[[], Awaitable[str]]  # a ticket, or the way to read one
_NOT_SHARED_AFTER = 10
_LAST_CALL = 0.5  # for a ticket that was read just as the time ran out
_SIGNALLED_WAIT = 3  # to pass the signal on, so that the other ranks end too


def main() -> NoReturn:
    """The program that a rankguard in front has its launcher run on every rank."""
    timeout, *size = sys.argv[1:]
    supervise(float(timeout), None, int(size[0]) if size else 0)


def supervise(
    timeout: float, place: placement.Place | None, size: int = 0, own: dict[str, Any] | None = None
) -> NoReturn:
    ticket = max(os.environ.pop(name, "") for name in tickets.VARIABLES)
    try:
        if not ticket:
            problem = f"the launcher must pass the variable {tickets.VARIABLE} to ranks"
            raise Refusal(problem, codes.CANNOT_START)
        here = place or placement.launched(os.environ, size)
        runtime = Runtime(ranks_have_terminal=bool(here.launcher) and not os.isatty(0))
    except Refusal as refusal:
        write_to_stderr(text.prefixed(str(refusal)))
        os._exit(refusal.code)
    runtime.run(lambda _: join(runtime, here, ticket, timeout, own))


async def join(
    runtime: Runtime,
    place: placement.Place,
    source: Source,
    timeout: float,
    own: dict[str, Any] | None = None,
    advice: str = "",
) -> int:
    """Take part in the job to its end, and return its code."""
    is_inherited = not own or bool(place.seat)
    sock, has_agent = await _find_hub(runtime, place, source, timeout, is_inherited, advice)
    supervisor = Supervisor(runtime, place, sock, own, has_agent=has_agent)
    code = await supervisor.wait()
    await supervisor.take_leave()
    return code


async def _find_hub(
    runtime: Runtime,
    place: placement.Place,
    source: Source,
    timeout: float,
    inherited: bool,
    advice: str,
) -> tuple[socket.socket, bool]:
    """A ticket from a file may be stale, so it is read anew."""
    loop, pause, patience = runtime.loop, 0.002, 2.0
    started, code, problem, ticket = loop.now, codes.TIMED_OUT, "", ""
    deadline = started + timeout
    while loop.now < deadline:
        try:
            ticket = source if isinstance(source, str) else await source()
            time_left = max(deadline - loop.now, _LAST_CALL)
            with loop.blocking():
                return _dial(runtime, place, ticket, min(patience, time_left))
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
            elif inherited and isinstance(error, ConnectionRefusedError):
                code = codes.CANNOT_START
                break
        # Spread out, so that thousands of ranks do not ask the file server in step.
        pause = min(pause * 1.3, 1.0)
        await loop.sleep(pause * (0.5 + os.urandom(1)[0] / 255))
        for event in runtime.unheard:
            if isinstance(event, p.Signalled | p.Lost) and code == codes.TIMED_OUT:
                code = 128 + event.signum if isinstance(event, p.Signalled) else codes.LOST
                deadline = min(deadline, loop.now + _SIGNALLED_WAIT)
    whom = "the rankguard in front" if inherited else "rank 0's supervisor"
    whom = "the first host" if place.seat else whom
    hint = advice if problem == os.strerror(errno.ENOENT) else "Check the firewall and --interface."
    message = f"{socket.gethostname()} could not reach {whom}: {problem}. {hint}"
    raise Refusal(message.strip() if code in (codes.TIMED_OUT, codes.CANNOT_START) else "", code)


def _dial(
    runtime: Runtime, place: placement.Place, ticket: str, timeout: float
) -> tuple[socket.socket, bool]:
    """The connection, and whether it is to this host's agent."""
    is_remote = tickets.read(ticket)[0]["namespace"] != net.network_namespace()
    if tickets.is_of_first_release(ticket):
        _decline(tickets.dial(ticket, timeout), place)
    if is_remote and placement.ranks_here(place, os.environ) > 1:
        from rankguard_launcher.drivers import agent

        if sock := agent.dial(runtime.guard, ticket, timeout):
            return sock, True
    return tickets.dial(ticket, timeout), False


def _decline(sock: socket.socket, place: placement.Place) -> NoReturn:
    """Fail the job in words that the first release understands."""
    problem, host = p.mismatch(__version__, "0.1.0"), socket.gethostname()
    joined = p.encode(p.Joined(place.rank, place.size, host, host))[:5]
    sock.sendall(
        line(joined) + line(p.encode(p.Failed(v.SETUP_FAILED, codes.CANNOT_START, problem)))
    )
    sock.close()
    raise Refusal(problem, codes.CANNOT_START)
