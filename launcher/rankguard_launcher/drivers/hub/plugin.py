"""What a feature or an observer can do in the hub. drivers/plugins.py says which a job has."""

from typing import TYPE_CHECKING, Any

from rankguard_launcher.model.protocol import Message
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.system.link import Link
from rankguard_launcher.system.runtime import Runtime

if TYPE_CHECKING:
    from rankguard_launcher.drivers.hub.hub import Hub

Json = dict[str, Any]


class HubPlugin:
    """It lasts for the whole run. Every method is optional."""

    def __init__(self, hub: "Hub") -> None:
        self.hub = hub
        self.note: Json | None = None  # if it has an ending to write: all that `end` needs for that
        self.variables: dict[str, str] = {}  # for the ranks, and for any job within them
        self.exported: dict[str, str] = {}  # for the ranks, and for this job alone

    @staticmethod
    def check(settings: Settings) -> None:
        """Before any process starts. Raises Refusal."""

    async def prepare(self) -> None:
        """Before the first attempt. After a signal, the hub waits only a moment more for this."""

    def attempt_begins(self) -> None:
        pass

    def hear(self, rank: int, event: Message) -> None:
        pass

    def answer(self, link: Link, question: Message) -> bool:
        """A subcommand's. False if it is not for this plugin."""
        return False

    async def check_saves(self) -> bool | None:
        """After an attempt that did not finish, once none of its ranks can be running.

        Returns whether the attempt has made a whole checkpoint, if this plugin can tell.
        """
        return None

    async def withdraw(self) -> None:
        """Undo `prepare`. This host has found its job running, and joins that."""

    def status(self) -> Json:
        """More for `rankguard status`."""
        return {}

    async def finish(self, job: Json, record: Json) -> Json:
        """The hub's own call of `end`."""
        return await self.end(self.hub.runtime, self.note, job, record) if self.note else {}

    @staticmethod
    async def end(runtime: Runtime, note: Json, job: Json, record: Json) -> Json:
        """Write the job's ending, and return any corrections to its record.

        If the hub is lost, other processes call this in its place, and perhaps more than one.
        """
        return {}
