"""From this host's command to its part in the job: as the hub, or under one hub after another."""

import hashlib
import json
import os
import socket
from functools import partial
from typing import Any

from rankguard._wire import net
from rankguard_launcher import __version__
from rankguard_launcher.launch.endpoint import Calls, Endpoint, Listener
from rankguard_launcher.launch.hosts.host import HostDriver
from rankguard_launcher.launch.hosts.switchboard import Switchboard
from rankguard_launcher.launch.rendezvous import Rendezvous
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.rules.election import CALL_WAIT, Election, Join, Lead
from rankguard_launcher.rules.host import Done
from rankguard_launcher.sinks import termination
from rankguard_launcher.sites import keys, pmi, tickets
from rankguard_launcher.sites.placement import Place
from rankguard_launcher.system import background
from rankguard_launcher.system.runtime import Main

_CALL_AGAIN_AFTER = 0.5


async def run(
    runtime: Main, place: Place, settings: Settings, command: list[str], key: keys.Key | None
) -> int:
    """With no key there is no endpoint: the job has one host, or a launcher started them."""
    try:
        done = await _Meeting(runtime, place, settings, command, key).take_part()
    except Refusal as refusal:
        termination.write(str(refusal))
        raise
    finally:
        pmi.hang_up(pmi.own_descriptor(), pmi.has_asked)
    if done.code and (path := (settings.torchrun or {}).get("error_file")):
        termination.write_error_file(path, done.code, done.words)
    return done.code


class _Meeting:
    def __init__(
        self,
        runtime: Main,
        place: Place,
        settings: Settings,
        command: list[str],
        key: keys.Key | None,
    ) -> None:
        self._runtime, self._loop, self._place = runtime, runtime.loop, place
        self._settings, self._command = settings, command
        self._endpoint = key and Endpoint(runtime, settings, key)
        self._file: Rendezvous | None = None
        self._host = HostDriver(runtime, settings, command)
        self._host.secret = key.secret if key else self._host.secret
        self._arrival = _arrival(settings, command, bool(key))
        self._board = Switchboard(self._loop, self._arrival.job, self._standing)
        self._election: Election | None = None
        self._calls = Calls(runtime, settings, self._endpoint.name if self._endpoint else "")
        self._has_led = False

    async def take_part(self) -> Done:
        if not self._endpoint and self._place.size > 1:
            name = pmi.launch_name(self._place, os.environ)
            self._file = Rendezvous(self._runtime, name, self._settings)
            await self._file.prepare()
        done, rules = await self._meet(), self._host.rules
        while done.moved_to or done.has_lost_hub or self._was_turned_away(done):
            if done.moved_to and (sock := await self._dial(done.moved_to)):
                done = await self._attend(sock)
            elif rules.state:
                done = await self._find_next_hub(rules.state, done)
            elif self._endpoint and not (rules.signum or rules.is_orphaned):
                await self._loop.sleep(_CALL_AGAIN_AFTER)
                done = await self._meet()
            else:
                break
        if self._file:
            await self._file.withdrawn()
        if self._has_led and rules.state and not self._board.to_hub:
            from rankguard_launcher.launch.hosts import copies

            await copies.update_own(self._runtime, self._settings, self._host.copy)
        # The hub has said its own summary. Under a launcher, that goes to the same place.
        is_said = self._board.to_hub or (rules.has_last_word and self._place.size > 1)
        if done.words and not (is_said and rules.is_admitted):
            self._runtime.say(done.words)
        if not self._board.to_hub:
            termination.write(done.words)
        return done

    def _was_turned_away(self, done: Done) -> bool:
        """By a job that is ending. Ours may follow it."""
        rules = self._host.rules
        if was := bool(done.words and not (rules.job_id or rules.has_last_word)):
            self._calls.note(ConnectionError("an earlier job there is still ending"))
        return was

    # The first hub

    async def _meet(self) -> Done:
        met: Listener | socket.socket | None = None
        if self._endpoint:
            met = await self._endpoint.meet(self._settings.node_rank, self._calls)
        elif self._file and self._place.rank:
            met = await self._call_by_file(self._file)
        elif self._file:
            met = Listener(self._loop, self._host.secret, self._settings.interface)
            await self._file.published(tickets.issue(met.address, met.secret))
        if met and self._settings.hub_may_move and not self._arrival.address:
            own = Listener(self._loop, self._host.secret, self._settings.interface)
            own.serve(self._board.accept)
            self._arrival = self._arrival.replace(address=own.address)
        if isinstance(met, socket.socket):
            return await self._attend(met)
        if met:
            self._host.endpoint, self._arrival = met, self._arrival.replace(has_endpoint=True)
            met.serve(self._board.accept)
        return await self._lead(None)

    async def _call_by_file(self, file: Rendezvous) -> socket.socket:
        whom = f"the first host by way of {self._settings.state_dir}, which all must share"
        calls = Calls(self._runtime, self._settings, whom)
        while await calls.are_due():
            try:
                address, self._host.secret = tickets.read(await file.fetch())
                with self._loop.blocking():
                    sock = net.dial(address, self._host.secret, calls.patience)
                    break
            except OSError as error:
                calls.note(error)
        return sock

    async def _attend(self, sock: socket.socket) -> Done:
        self._election, returns_to = None, self._host.rules.state and self._host.rules.job_id
        return await self._host.attend(sock, self._arrival.replace(returns_to=returns_to or ""))

    async def _lead(self, election: Election | None) -> Done:
        from rankguard_launcher.launch.hosts.hub import HostsHub

        job = self._runtime, self._host.rules.settings, self._command
        hub = HostsHub(*job, self._arrival, self._host, self._endpoint, election)
        hub.ticket_files += [self._file.path] if self._file else []
        self._board.to_hub, self._election, self._has_led = hub.take_call, None, True
        self._loop.start(hub.serve())
        done = await self._host.attend(hub.own_socket, None)
        if hub.has_stepped_down:
            self._board.to_hub = None
        if hub.moved_to:
            await hub.withdraw()
        return done

    # Later hubs

    async def _find_next_hub(self, state: p.JobState, lost: Done) -> Done:
        from rankguard_launcher.launch.hosts import canvass, copies

        rules, runtime = self._host.rules, self._runtime
        election = Election(
            rules.settings, state, self._arrival.id, rules.is_hub_gone, self._loop.now
        )
        election.is_leaving |= bool(rules.signum or rules.is_orphaned)
        if not election.is_leaving:
            was_hub = state.version[1] == self._arrival.id
            why = "" if was_hub else f"lost touch with {rules.hub_host}; "
            runtime.say(f"{why}looking for the job's other hosts")
        self._election = election
        while isinstance(outcome := await canvass.run(runtime, election, self._host.secret), Join):
            if sock := await self._dial(outcome.address):
                return await self._attend(sock)
            await self._loop.sleep(_CALL_AGAIN_AFTER)
        if isinstance(outcome, Lead):
            return await self._lead(election)
        signalled = runtime.ending()
        signum = signalled.signum if isinstance(signalled, p.Signalled) else rules.signum
        if outcome.must_record and self._host.copy:
            await copies.finish(runtime, rules, self._host.copy, signum)
        return Done(128 + signum) if signalled else Done(lost.code, lost.words)

    async def _dial(self, address: Any) -> socket.socket | None:
        call = partial(net.dial, address, self._host.secret, CALL_WAIT)
        return await background.attempt(self._loop, call, 2 * CALL_WAIT)

    def _standing(self, asker: p.Standing | None) -> p.Standing:
        if not self._election:
            return self._host.rules.standing(self._arrival.id, self._arrival.address)
        if asker:
            self._election.hear(self._loop.now, asker)
        return self._election.standing


def _arrival(settings: Settings, command: list[str], has_endpoint: bool) -> p.HostJoined:
    assert settings.nnodes and settings.nproc_per_node
    digest = hashlib.sha256(json.dumps(command).encode()).hexdigest()
    job = settings.rdzv_id or (digest if has_endpoint else "")
    terms = {"--nnodes": ":".join(map(str, dict.fromkeys(settings.nnodes)))}
    if not settings.hosts_may_differ:
        terms["--nproc-per-node"] = str(settings.nproc_per_node)
    place = settings.node_rank, settings.nproc_per_node
    arrival = p.HostJoined(p.VERSION, __version__, socket.gethostname(), job, terms, *place)
    return arrival.replace(is_spare=settings.spare, id=os.urandom(8).hex())
