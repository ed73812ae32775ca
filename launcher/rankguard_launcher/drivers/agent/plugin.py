"""What a feature or an observer can do for one rank. drivers/plugins.py says which a job has."""

from typing import TYPE_CHECKING, Any

from rankguard_launcher.model import protocol as p

if TYPE_CHECKING:
    from rankguard_launcher.drivers.agent.processes import Processes

Facts = dict[str, Any]


class Command:
    """A process that is about to start."""

    def __init__(self, role: str, argv: list[str], environ: dict[str, str]) -> None:
        self.role, self.argv, self.environ = role, argv, environ  # "rank", "task" or "helper"
        self.fds: dict[int, int] = {}  # its descriptors, where they are not the task's
        self.cpus: set[int] = set()  # likewise
        self.blocked: tuple[int, ...] = ()  # signals
        self.is_built_in = False  # our own server, which says when it is ready and survives TERM


class RankPlugin:
    """It lasts for one attempt. Every method is optional."""

    def __init__(self, rank: "Processes") -> None:
        self.rank = rank

    def variables(self, attempt: int, start: p.Start) -> dict[str, str]:
        """For the rank's own process. Raises OSError."""
        return {}

    async def starting(self) -> None:
        """The rank's own process is about to be prepared, and waits for this."""

    def prepare(self, command: Command) -> None:
        """Change the rank's own process before it starts. Raises OSError."""

    async def started(self) -> None:
        """The rank's own process runs."""

    async def obey(self, order: p.Message) -> None:
        """It sees each of the hub's orders. The next order waits until it returns."""

    def exited(self) -> None:
        """One of the rank's commands has, and the hub is about to hear of it."""

    async def facts(self, purpose: str, deadline: float) -> Facts:
        """Its part of the answer to a survey."""
        return {}

    def ending(self) -> None:
        """The rank's processes are about to be ended."""

    async def ended(self, order: p.Terminate) -> str:
        """They are gone. Returns why no other attempt may start on this host, if so."""
        return ""

    def close(self) -> None:
        """Another attempt follows, in place."""

    async def finish(self) -> None:
        """The launch is over."""
