"""Starting thin parents and an agent on this host, from a rankguard that is already running.

In front of a launcher, the hub forks its own host's agent ahead of time. It does not under Slurm,
where only an agent inside the step sees Slurm's signals.
"""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from rankguard_launcher.model import codes, text
from rankguard_launcher.sites import tickets
from rankguard_launcher.sites.placement import Place
from rankguard_launcher.system import forks, guard, parent, python
from rankguard_launcher.system.children import OnExit
from rankguard_launcher.system.runtime import Main, write_to_stderr

AgentMain = Callable[[int], NoReturn]  # gets its listener


def become_parent(
    launch: bytes,
    agent: AgentMain,
    environ: Mapping[str, str],
    details: dict[str, Any],
    title: Sequence[str] = (),
) -> NoReturn:
    """Join the agent of this launch, or fork it. `title` is for ps and pkill to see."""

    def start_agent(listener: int) -> int:
        return forks.start(partial(agent, listener), [listener])

    given = {os.fsencode(name): os.fsencode(value) for name, value in environ.items()}
    try:
        arguments = parent.join(parent.agent_address(launch), start_agent, given, details)
    except OSError as error:
        write_to_stderr(text.prefixed(str(guard.cannot_fork(error))))
        os._exit(codes.CANNOT_START)
    for fd in arguments[:2]:
        os.set_inheritable(fd, True)
    argv = python.thin_parent("resume", *map(str, arguments), *title)
    os.execve(argv[0], argv, given)


def start_parent(
    runtime: Main, environ: Mapping[str, str], place: Place, on_exit: OnExit, own: object = None
) -> int:
    """As a launcher would. `environ` has the ticket. Raises OSError."""
    from rankguard_launcher.launch import by_ticket  # before the forks, so that it is loaded once

    details = {"place": tuple(place), "own": own}
    # Two hosts' commands may share a machine. Each needs its own agent, which ends with it.
    launch = _launch(environ) + os.fsencode(place.host)
    main = partial(become_parent, launch, by_ticket.main, environ, details)
    return runtime.children.fork(main, on_exit)


def reserve_agent(
    runtime: Main, environ: Mapping[str, str], is_our_launch: bool
) -> Callable[[], None]:
    """Take this host's place before a launcher's tasks come. The result forks the agent.

    A fork saves an interpreter's start, and it loads while the launcher does.
    """

    def main() -> NoReturn:
        from rankguard_launcher.launch import by_ticket

        by_ticket.main(listener.fileno(), environ[tickets.VARIABLE], is_our_launch)

    def fork() -> None:
        with listener:
            runtime.children.fork(main, lambda _: None, [listener.fileno()])

    listener = socket.socket(socket.AF_UNIX)
    listener.bind(parent.agent_address(_launch(environ)))
    listener.listen(socket.SOMAXCONN)
    return fork


def _launch(environ: Mapping[str, str]) -> bytes:
    return parent.launch_of(os.fsencode(environ[tickets.VARIABLE]))
