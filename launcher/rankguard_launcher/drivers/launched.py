"""A rankguard that a launcher started on each rank, or that runs alone. Rank 0's has the hub."""

import json
import os
import socket

from rankguard_launcher.drivers.rank.joining import join
from rankguard_launcher.drivers.rendezvous import ADVICE, Rendezvous
from rankguard_launcher.model import codes
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sites import keys, pmi, tickets
from rankguard_launcher.sites.placement import Place
from rankguard_launcher.system.runtime import Runtime

_RANK_0_WAIT = 10  # if it is there after all, its own timeout began at about the same time


async def run(
    runtime: Runtime, place: Place, settings: Settings, command: list[str], key: keys.Key | None
) -> int:
    try:
        return await _take_part(runtime, place, settings, command, key)
    except Refusal as refusal:
        # If we left Hydra without a last word, it would kill the other ranks and choose the code.
        if str(refusal):
            runtime.say(str(refusal))
        if refusal.code == codes.TIMED_OUT:
            await pmi.release_hydra(runtime.loop, refusal.code, after=_RANK_0_WAIT)
        pmi.hang_up(os.environ)
        return refusal.code


async def _take_part(
    runtime: Runtime, place: Place, settings: Settings, command: list[str], key: keys.Key | None
) -> int:
    if key:
        return await _meet_at_endpoint(runtime, place, settings, command, key)
    file = Rendezvous(runtime, place, settings) if place.size > 1 else None
    if file:
        await file.prepare()
    if place.rank == 0 or not file:
        from rankguard_launcher.drivers.hub.inside import Inside

        return await Inside(runtime, place, settings, command, file).serve()
    advice = f"{socket.gethostname()} sees no sign of rank 0 in {settings.state_dir}. {ADVICE}"
    timeout = settings.startup_timeout
    if settings.mlflow:  # rank 0 creates the run first, and may be slow to load MLflow
        from rankguard_launcher.sinks import mlflow

        timeout, advice = timeout + mlflow.TIMEOUT, ""
        file.timeout = timeout
    own = {"command": command, "settings": vars(settings)}
    return await join(runtime, place, file.fetch, timeout, own, advice)


async def _meet_at_endpoint(
    runtime: Runtime, place: Place, settings: Settings, command: list[str], key: keys.Key
) -> int:
    """In place of the file: rank 0 hands its ticket out there, but for the key."""
    from rankguard_launcher.drivers.endpoint import Endpoint

    secret = keys.derive(key.secret, pmi.launch_name(place, os.environ))
    endpoint = Endpoint(runtime, settings, key._replace(secret=secret))
    if place.rank == 0:
        from rankguard_launcher.drivers.hub.inside import AtEndpoint

        return await AtEndpoint(runtime, place, settings, command, endpoint.open()).serve()
    address, nonce = json.loads(await endpoint.fetch())
    ticket = tickets.issue(address, keys.derive(secret, nonce))
    own = {"command": command, "settings": vars(settings)}
    return await join(runtime, place, ticket, settings.startup_timeout, own)
