"""From this host's command to its part in the job: the first host's, or a member's."""

import hashlib
import json
import os
import socket
from typing import TYPE_CHECKING

from rankguard_launcher import __version__
from rankguard_launcher.drivers.endpoint import Calls, Door, Endpoint
from rankguard_launcher.drivers.rendezvous import Rendezvous
from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sinks import termination
from rankguard_launcher.sites import keys, pmi, tickets
from rankguard_launcher.sites.placement import Place
from rankguard_launcher.system.runtime import Runtime

if TYPE_CHECKING:
    from rankguard_launcher.drivers.hosts.member import Member

_CALL_AGAIN_AFTER = 0.5


class _TurnedAway(ConnectionError):
    """By a job that is ending. Ours may follow it."""


async def run(
    runtime: Runtime, place: Place, settings: Settings, command: list[str], key: keys.Key | None
) -> int:
    """With no key there is no endpoint: the job has one host, or a launcher started them."""
    try:
        return await _Meeting(runtime, place, settings, command, key).take_part()
    except Refusal as refusal:
        termination.write(str(refusal))
        raise
    finally:
        pmi.hang_up(os.environ)


class _Meeting:
    def __init__(
        self,
        runtime: Runtime,
        place: Place,
        settings: Settings,
        command: list[str],
        key: keys.Key | None,
    ) -> None:
        self._runtime, self._place = runtime, place
        self._settings, self._command = settings, command
        self._endpoint = key and Endpoint(runtime, settings, key)
        self._secret = key.secret if key else os.urandom(32)

    async def take_part(self) -> int:
        settings, runtime = self._settings, self._runtime
        if self._endpoint:
            return await self._meet_at(self._endpoint)
        if self._place.size == 1:
            return await self._chair(None)
        file = Rendezvous(runtime, self._place, settings)
        await file.prepare()
        if self._place.rank:
            return await self._attend(await self._call_by_file(file))
        door = Door(runtime.loop, self._secret, settings.interface)
        await file.published(tickets.issue(door.address, self._secret))
        code = await self._chair(door)
        await file.withdrawn()
        return code

    async def _meet_at(self, endpoint: Endpoint) -> int:
        calls = endpoint.calls()
        while not isinstance(met := await endpoint.meet(self._settings.node_rank, calls), Door):
            try:
                return await self._attend(met)
            except _TurnedAway as error:
                calls.note(error)
                await self._runtime.loop.sleep(_CALL_AGAIN_AFTER)
        return await self._chair(met)

    async def _call_by_file(self, file: Rendezvous) -> socket.socket:
        whom = f"the first host by way of {self._settings.state_dir}, which all must share"
        calls = Calls(self._runtime, self._settings, whom)
        while await calls.are_due():
            try:
                ticket = await file.fetch()
                with self._runtime.loop.blocking():
                    sock, self._secret = (
                        tickets.dial(ticket, calls.patience),
                        tickets.read(ticket)[1],
                    )
                    break
            except OSError as error:
                calls.note(error)
        return sock

    async def _chair(self, door: Door | None) -> int:
        from rankguard_launcher.drivers.hosts.chair import Chair

        job = self._runtime, self._settings, self._command
        return self._end(await Chair(*job, self._arrival(), door, self._place.size == 1).preside())

    async def _attend(self, sock: socket.socket) -> int:
        from rankguard_launcher.drivers.hosts.crew import Crew
        from rankguard_launcher.drivers.hosts.member import Member

        runtime = self._runtime
        crew, arrival = Crew(runtime, self._settings, self._command), self._arrival()
        while True:
            member = Member(runtime, self._settings, crew, self._secret)
            if leave := await member.attend(sock, arrival):
                if member.job_id and not (crew.has_run or leave.words):
                    runtime.say("the job finished before this host was given any ranks")
                return self._leave(member, leave)
            if crew.has_run and not (crew.code or crew.pids):  # only the hub gives that code
                return 0
            if member.signum or member.is_orphaned:
                return crew.code or (128 + member.signum if member.signum else codes.LOST)
            if self._endpoint and not (member.job_id or arrival.returns_to):
                raise _TurnedAway("an earlier job there is still ending")
            how = "has died" if member.hub_is_dead else "no longer answers"
            why = f"node-lost: {member.first_host or 'the first host'}: its rankguard {how}"
            lost = Refusal(f"{why}, and the job is over for this host", crew.code or codes.LOST)
            if not (self._endpoint and self._may_return(member)):
                raise lost
            arrival = arrival.replace(returns_to=member.job_id)
            try:
                sock = await self._endpoint.call(is_return=True)
            except Refusal as refusal:
                raise lost if str(refusal) else refusal from None

    def _leave(self, member: "Member", leave: p.Leave) -> int:
        termination.write(leave.words)
        # Under a launcher, the first host's summary goes to the same place.
        if leave.words and not (member.job_id and self._place.size > 1):
            self._runtime.say(leave.words)
        return self._end(leave)

    def _end(self, leave: p.Leave) -> int:
        if leave.code and (path := (self._settings.torchrun or {}).get("error_file")):
            termination.write_error_file(path, leave.code, leave.words)
        return leave.code

    def _may_return(self, member: "Member") -> bool:
        may_go_on = member.settings.may_restart and not member.hub_is_dead
        return may_go_on and bool(member.job_id) and self._place.size == 1

    def _arrival(self) -> p.Arrived:
        settings = self._settings
        assert settings.nnodes and settings.nproc_per_node
        command = hashlib.sha256(json.dumps(self._command).encode()).hexdigest()
        job = settings.rdzv_id or (command if self._endpoint else "")
        terms = {"--nnodes": ":".join(map(str, dict.fromkeys(settings.nnodes)))}
        if not settings.hosts_may_differ:
            terms["--nproc-per-node"] = str(settings.nproc_per_node)
        place = settings.node_rank, settings.nproc_per_node
        return p.Arrived(p.VERSION, __version__, socket.gethostname(), job, terms, *place)
