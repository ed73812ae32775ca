"""A rankguard that a launcher started on each rank, or that runs alone. Rank 0's has the hub."""

import os
import socket

from rankguard_launcher.drivers.rank.joining import find_hub
from rankguard_launcher.drivers.rank.supervisor import Uplink
from rankguard_launcher.model import codes
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.model.verdict import DEADLINE
from rankguard_launcher.sinks import store
from rankguard_launcher.sites import pmi, tickets
from rankguard_launcher.sites.placement import Place
from rankguard_launcher.system.runtime import Runtime

_ADVICE = (
    "Set --state-dir to a folder that all hosts share, or put rankguard in front of the launcher."
)
_RANK_0_WAIT = 10  # if it is there after all, its own timeout began at about the same time


def run(runtime: Runtime, place: Place, settings: Settings, command: list[str]) -> int:
    try:
        return _take_part(runtime, place, settings, command)
    except Refusal as refusal:
        # If we left Hydra without a last word, it would kill the other ranks and choose the code.
        if str(refusal):
            runtime.say(str(refusal))
        if refusal.code == codes.TIMED_OUT:
            pmi.release_hydra(runtime.loop, refusal.code, after=_RANK_0_WAIT)
        pmi.hang_up(os.environ)
        return refusal.code


def _take_part(runtime: Runtime, place: Place, settings: Settings, command: list[str]) -> int:
    own = {"command": command, "settings": vars(settings)}
    rendezvous = _rendezvous(place, settings) if place.size > 1 else ""
    if place.rank:
        warning = (
            f"{socket.gethostname()} sees no sign of rank 0 in {settings.state_dir}. {_ADVICE}"
        )
        timeout, advice = settings.startup_timeout, warning
        if settings.mlflow:  # rank 0 creates the run first, and may be slow to load MLflow
            from rankguard_launcher.sinks import tracker

            timeout, advice = timeout + tracker.TIMEOUT, ""
        sock = find_hub(runtime, place, lambda: tickets.fetch(rendezvous), timeout, advice=advice)
        return Uplink(runtime, place, sock, own).wait()

    from rankguard_launcher.drivers.hub.leadership import Leadership

    leadership = Leadership(runtime, settings, command)
    hub = leadership.new_hub(place.size, in_front=False, variables={})
    if rendezvous:
        runtime.guard.bequeath(rendezvous=rendezvous)
        try:
            tickets.publish(rendezvous, hub.ticket)
        except OSError as error:
            raise _unwritable(settings, error) from None
        hub.on_all_joined = lambda: tickets.withdraw(rendezvous)
    ours, hubs = socket.socketpair()
    hub.accept(hubs)
    uplink = Uplink(runtime, place, ours, own, has_hub=True)
    hub.run()
    tickets.withdraw(rendezvous)
    verdict = hub.job.verdict()
    leadership.conclude(verdict)
    runtime.stderr.finish(0.5)  # a launcher may kill us as soon as another rank exits
    hub.dismiss(verdict.code)
    never_came = hub.job.findings.has(DEADLINE) and not hub.job.roster.all_joined
    return uplink.wait(ranks_missing=hub.lost_in_silence or never_came)


def _rendezvous(place: Place, settings: Settings) -> str:
    """The file in which rank 0 leaves its ticket."""
    name = tickets.launch_name(place, os.environ)
    if not settings.state_dir:
        raise Refusal(
            f"the ranks need a state folder to find each other. {_ADVICE}", codes.CANNOT_START
        )
    try:
        folder = store.prepare(settings.state_dir, "launches")
        if not os.access(folder, os.W_OK):
            raise PermissionError(0, "it is read-only")
    except OSError as error:
        raise _unwritable(settings, error) from None
    return os.path.join(folder, name)


def _unwritable(settings: Settings, error: OSError) -> Refusal:
    problem = f"the ranks find each other in {settings.state_dir}, which cannot be written"
    return Refusal(f"{problem}: {error.strerror}. {_ADVICE}", codes.CANNOT_START)
