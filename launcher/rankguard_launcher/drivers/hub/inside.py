"""Rank 0's rankguard, where a launcher started one on each rank or it runs alone."""

import contextlib
import os
import socket
from typing import TYPE_CHECKING

from rankguard._wire import net
from rankguard_launcher.drivers.hub.hub import Hub
from rankguard_launcher.drivers.rank.supervisor import Supervisor
from rankguard_launcher.model import codes
from rankguard_launcher.model.protocol import Failed, Message, Start
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.model.verdict import DEADLINE, SETUP_FAILED
from rankguard_launcher.rules.run.state import Form
from rankguard_launcher.sites import keys, pmi, tickets
from rankguard_launcher.sites.placement import Place
from rankguard_launcher.system.link import line
from rankguard_launcher.system.runtime import Runtime

if TYPE_CHECKING:
    from rankguard_launcher.drivers.endpoint import Door
    from rankguard_launcher.drivers.rendezvous import Rendezvous

_FLUSH_WAIT = 0.2
_OUTPUT_WAIT = 1  # for the launcher to pass on the ranks' last lines


class Inside(Hub):
    def __init__(
        self,
        runtime: Runtime,
        place: Place,
        settings: Settings,
        command: list[str],
        file: "Rendezvous | None",
    ) -> None:
        """`file` is where the other ranks look for the ticket, if there are any."""
        super().__init__(runtime, settings, command, Form(net.machine(), place.size))
        self._place, self._file = place, file
        self._own = {"command": command, "settings": vars(settings)}
        self._supervisor: Supervisor

    async def serve(self) -> int:
        await super().serve()
        if self._file:
            await self._file.withdrawn()
        await self.loop.until(lambda: self.links.flushed, _FLUSH_WAIT)
        code, job = await self._supervisor.wait(), self.run.job
        never_came = job.findings.has(DEADLINE) and not job.roster.all_joined
        if self.run.contact.lost_in_silence or never_came:
            await pmi.release_hydra(self.loop, code, after=_OUTPUT_WAIT)
        await self._supervisor.take_leave()
        return code

    def begin_attempt(self) -> None:
        ours, hubs = socket.socketpair()
        self.links.accept(hubs)
        self._supervisor = Supervisor(self.runtime, self._place, ours, self._own, has_hub=True)
        if self._file:
            self._file.publish(
                self.links.ticket,
                lambda why: self.post(Failed(SETUP_FAILED, codes.CANNOT_START, why)),
            )

    def all_have_joined(self) -> None:
        super().all_have_joined()
        if self._file:
            self._file.withdraw()


class AtEndpoint(Inside):
    def __init__(
        self, runtime: Runtime, place: Place, settings: Settings, command: list[str], door: "Door"
    ) -> None:
        super().__init__(runtime, place, settings, command, None)
        self._door, self._nonce = door, os.urandom(16).hex()

    def fresh_key(self) -> bytes:
        return keys.derive(self._door.secret, self._nonce)

    def begin_attempt(self) -> None:
        super().begin_attempt()
        self._door.serve(self._direct)

    def _send(self, rank: int, order: Message) -> None:
        if isinstance(order, Start):  # the port may be meant for PyTorch's store too
            self._door.close()
        super()._send(rank, order)

    def _direct(self, sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError):
            sock.sendall(line([tickets.read(self.links.ticket)[0], self._nonce]))
