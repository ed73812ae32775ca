"""How a supervisor comes to its hub: by an inherited ticket, or by one in the state folder."""

import errno
import os
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

from rankguard_launcher import __version__
from rankguard_launcher.drivers.rank.supervisor import Uplink
from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sites import placement, tickets
from rankguard_launcher.system.link import line
from rankguard_launcher.system.runtime import Runtime, write_to_stderr

_NOT_SHARED_AFTER = 10
_SIGNALLED_WAIT = 3  # to pass the signal on, so that the other ranks end too


def main() -> NoReturn:
    """The program that a rankguard in front has its launcher run on every rank."""
    ticket = max(os.environ.pop(name, "") for name in tickets.VARIABLES)
    try:
        if not ticket:
            raise Refusal(
                f"the launcher must pass the variable {tickets.VARIABLE} to ranks",
                codes.CANNOT_START,
            )
        timeout, *given = sys.argv[1:]  # the rank and the size, only the size, or neither
        if len(given) == 2:
            place = placement.Place(int(given[0]), int(given[1]))
        else:
            place = placement.launched(os.environ, *map(int, given))
        runtime = Runtime()
    except Refusal as refusal:
        write_to_stderr(text.prefixed(str(refusal)))
        os._exit(refusal.code)

    def supervise(runtime: Runtime) -> int:
        sock = find_hub(runtime, place, lambda: ticket, float(timeout), inherited=True)
        return Uplink(runtime, place, sock).wait()

    runtime.run(supervise)


def find_hub(
    runtime: Runtime,
    place: placement.Place,
    fetch: Callable[[], str],
    timeout: float,
    inherited: bool = False,
    advice: str = "",
) -> socket.socket:
    """A ticket from a file may be stale, so it is read anew."""
    loop, pause, patience = runtime.loop, 0.002, 2.0
    started, code, problem = loop.now, codes.TIMED_OUT, ""
    deadline = started + timeout
    while loop.now < deadline:
        try:
            with loop.blocking():
                sock = tickets.dial(ticket := fetch(), min(patience, deadline - loop.now))
            if tickets.is_of_first_release(ticket):
                _decline(sock, place)
            return sock
        except OSError as error:
            problem = error.strerror or str(error)
            if isinstance(error, TimeoutError):
                patience *= 2  # the hub may only be busy with thousands of others
            elif inherited and isinstance(error, ConnectionRefusedError):
                code = codes.CANNOT_START
                break
            elif isinstance(error, FileNotFoundError) and loop.now > started + _NOT_SHARED_AFTER:
                if advice:
                    runtime.say(advice)
                advice = ""
        # Spread out, so that thousands of ranks do not ask the file server in step.
        pause = min(pause * 1.3, 1.0)
        loop.run_until(lambda: False, pause * (0.5 + os.urandom(1)[0] / 255))
        for event in runtime.unheard:
            if isinstance(event, p.Signalled | p.Lost) and code == codes.TIMED_OUT:
                code = 128 + event.signum if isinstance(event, p.Signalled) else codes.LOST
                deadline = min(deadline, loop.now + _SIGNALLED_WAIT)
    whom = "the rankguard in front" if inherited else "rank 0's supervisor"
    hint = advice if problem == os.strerror(errno.ENOENT) else "Check the firewall and --interface."
    message = f"{socket.gethostname()} could not reach {whom}: {problem}. {hint}"
    raise Refusal(message.strip() if code in (codes.TIMED_OUT, codes.CANNOT_START) else "", code)


def _decline(sock: socket.socket, place: placement.Place) -> NoReturn:
    """Fail the job in words that the first release understands."""
    problem, host = p.mismatch(__version__, "0.1.0"), socket.gethostname()
    joined = p.encode(p.Joined(place.rank, place.size, host, host))[:5]
    sock.sendall(
        line(joined) + line(p.encode(p.Failed(v.SETUP_FAILED, codes.CANNOT_START, problem)))
    )
    sock.close()
    raise Refusal(problem, codes.CANNOT_START)
