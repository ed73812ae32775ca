"""The agent inside a launcher. It finds the hub, or with rank 0 it becomes the hub."""

import json
import os
import socket
from typing import TYPE_CHECKING

from rankguard_launcher.drivers.agent.agent import Agent
from rankguard_launcher.drivers.agent.supervisor import Supervisor
from rankguard_launcher.launch.by_ticket import call_hub
from rankguard_launcher.launch.rendezvous import ADVICE, Rendezvous
from rankguard_launcher.model import codes
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sites import keys, tickets
from rankguard_launcher.system.loop import Task

if TYPE_CHECKING:
    from rankguard_launcher.launch.endpoint import Endpoint
    from rankguard_launcher.launch.inside_hub import InsideHub

_RANK_0_WAIT = 10  # if it is there after all, its own timeout began at about the same time
_OUTPUT_WAIT = 1  # for the launcher to pass on the ranks' last lines
_TRACKER_WAIT = 120  # rank 0 makes a tracker's run first, and may be slow to load its library


class InsideAgent(Agent):
    def __init__(self, listener: int, launch: str, key: keys.Key | None) -> None:
        super().__init__(listener, is_of_a_task=True)
        self._launch = launch
        self._key = key and key._replace(secret=keys.derive(key.secret, launch))
        self._search: Task | None = None
        self._own_hub: InsideHub | None = None

    def arrive(self, supervisor: Supervisor) -> None:
        assert supervisor.own
        settings = Settings(**supervisor.own["settings"])
        if supervisor.place.rank == 0 and not (self.has_hub or self.is_connected):
            if self._search:
                self.loop.cancel(self._search)
            self.has_hub = True
            self.loop.start(self._become_hub(supervisor, settings, supervisor.own["command"]))
        elif not (self._search or self.has_hub):
            self._search = self.look_for_hub(lambda: self._find_hub(settings))
            self.loop.start(self._search)

    async def before_leaving(self, code: int) -> None:
        """MPICH's mpiexec would wait for ever for a rank that never came, or that was lost."""
        if hub := self._own_hub:
            if await hub.ended():
                await self.supervisors[0].release_launcher(hub.code, _OUTPUT_WAIT)
        elif code == codes.TIMED_OUT:
            await self.supervisors[0].release_launcher(code, _RANK_0_WAIT)

    async def _find_hub(self, settings: Settings) -> socket.socket:
        timeout, whom = settings.startup_timeout, "the rankguard of rank 0"
        if self._key:  # in place of the file: rank 0 hands its ticket out there, but for the key
            address, nonce = json.loads(await self._endpoint(settings, self._key).fetch())
            ticket = tickets.issue(address, keys.derive(self._key.secret, nonce))
            return await call_hub(self.runtime, ticket, timeout, whom)
        file = Rendezvous(self.runtime, self._launch, settings)
        await file.prepare()
        advice = f"{socket.gethostname()} sees no sign of rank 0 in {settings.state_dir}. {ADVICE}"
        if settings.mlflow:
            file.timeout, advice = timeout + _TRACKER_WAIT, ""
        return await call_hub(self.runtime, file.fetch, file.timeout, whom, advice)

    async def _become_hub(self, first: Supervisor, settings: Settings, command: list[str]) -> None:
        """With rank 0's variables and streams, whichever rank has started this process."""
        from rankguard_launcher.launch.inside_hub import InsideHub

        runtime, parent, size = self.runtime, first.parent, first.place.size
        self.take_environment(parent)
        for number, fd in enumerate(parent.streams):
            os.dup2(fd, number)
        for warning in parent.details["warnings"]:
            runtime.say(warning)
        try:
            listener = self._key and self._endpoint(settings, self._key).open()
            file = (
                Rendezvous(runtime, self._launch, settings) if size > 1 and not listener else None
            )
            if file:
                await file.prepare()
        except Refusal as refusal:
            self.refusal = refusal
            return
        runtime.unheard.clear()
        self._own_hub = InsideHub(runtime, size, settings, command, listener or file, self.connect)
        parent.listen(runtime.hear)  # until the rank has its supervisor
        await self._own_hub.serve()

    def _endpoint(self, settings: Settings, key: keys.Key) -> "Endpoint":
        from rankguard_launcher.launch.endpoint import Endpoint

        return Endpoint(self.runtime, settings, key)
