"""From this host's command to its part in the job. The host that the others call is the hub too."""

import hashlib
import json
import os
import socket

from rankguard_launcher import __version__
from rankguard_launcher.launch.endpoint import Calls, Endpoint, Listener
from rankguard_launcher.launch.hosts.host import HostDriver
from rankguard_launcher.launch.rendezvous import Rendezvous
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.rules.host import Done, Host
from rankguard_launcher.sinks import termination
from rankguard_launcher.sites import keys, pmi, tickets
from rankguard_launcher.sites.placement import Place
from rankguard_launcher.system.runtime import Main

_CALL_AGAIN_AFTER = 0.5


class _TurnedAway(ConnectionError):
    """By a job that is ending. Ours may follow it."""


async def run(
    runtime: Main, place: Place, settings: Settings, command: list[str], key: keys.Key | None
) -> int:
    """With no key there is no endpoint: the job has one host, or a launcher started them."""
    try:
        return await _Meeting(runtime, place, settings, command, key).take_part()
    except Refusal as refusal:
        termination.write(str(refusal))
        raise
    finally:
        pmi.hang_up(pmi.own_descriptor(), pmi.has_asked)


class _Meeting:
    def __init__(
        self,
        runtime: Main,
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
            return await self._be_hub(None)
        file = Rendezvous(runtime, pmi.launch_name(self._place, os.environ), settings)
        await file.prepare()
        if self._place.rank:
            return await self._attend(await self._call_by_file(file))
        listener = Listener(runtime.loop, self._secret, settings.interface)
        await file.published(tickets.issue(listener.address, self._secret))
        code = await self._be_hub(listener, file.path)
        await file.withdrawn()
        return code

    async def _meet_at(self, endpoint: Endpoint) -> int:
        calls = endpoint.calls()
        while not isinstance(met := await endpoint.meet(self._settings.node_rank, calls), Listener):
            try:
                return await self._attend(met)
            except _TurnedAway as error:
                calls.note(error)
                await self._runtime.loop.sleep(_CALL_AGAIN_AFTER)
        return await self._be_hub(met)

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

    async def _be_hub(self, listener: Listener | None, *ticket_files: str) -> int:
        from rankguard_launcher.launch.hosts.hub import HostsHub

        job = self._runtime, self._settings, self._command
        hub = HostsHub(*job, self._arrival(), listener, self._secret, self._place.size == 1)
        hub.ticket_files += ticket_files
        self._runtime.loop.start(hub.serve())
        rules = Host(self._settings, False, True, self._runtime.loop.now)
        return self._end(await HostDriver(*job, rules, self._secret).attend(hub.own_socket, None))

    async def _attend(self, sock: socket.socket) -> int:
        runtime, endpoint, arrival = self._runtime, self._endpoint, self._arrival()
        rules = Host(self._settings, self._place.size == 1, False, runtime.loop.now)
        driver = HostDriver(runtime, self._settings, self._command, rules, self._secret)
        while True:
            runtime.listen(driver.post)
            done = await driver.attend(sock, arrival)
            runtime.listen(runtime.unheard.append)
            if rules.has_last_word:
                termination.write(done.words)
                # Under a launcher, the first host's summary goes to the same place.
                if done.words and not (rules.is_admitted and self._place.size > 1):
                    runtime.say(done.words)
                return self._end(done)
            if endpoint and done.words and not rules.job_id:
                raise _TurnedAway("an earlier job there is still ending")
            lost = Refusal(done.words, done.code)
            if not (endpoint and done.calls_again):
                raise lost
            arrival = arrival.replace(returns_to=rules.job_id)
            try:
                sock = await endpoint.call(is_return=True)
            except Refusal as refusal:
                raise lost if str(refusal) else refusal from None

    def _end(self, done: Done) -> int:
        if done.code and (path := (self._settings.torchrun or {}).get("error_file")):
            termination.write_error_file(path, done.code, done.words)
        return done.code

    def _arrival(self) -> p.HostJoined:
        settings = self._settings
        assert settings.nnodes and settings.nproc_per_node
        command = hashlib.sha256(json.dumps(self._command).encode()).hexdigest()
        job = settings.rdzv_id or (command if self._endpoint else "")
        terms = {"--nnodes": ":".join(map(str, dict.fromkeys(settings.nnodes)))}
        if not settings.hosts_may_differ:
            terms["--nproc-per-node"] = str(settings.nproc_per_node)
        place = settings.node_rank, settings.nproc_per_node
        return p.HostJoined(p.VERSION, __version__, socket.gethostname(), job, terms, *place)
