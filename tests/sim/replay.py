"""Feeds a real job's trace through today's rules, and says where their orders differ.

.venvs/mpich/bin/python tests/sim/replay.py ~/.local/state/rankguard/jobs/ID.trace
"""

import sys
from itertools import groupby
from math import inf

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.run import stages
from rankguard_launcher.rules.run.run import Run
from rankguard_launcher.rules.run.state import Form
from rankguard_launcher.sinks import trace

# The names of kinds and fields in the traces of release 0.2.0, each with today's.
RENAMED = """
    Dialled:EnteredMpiInit Initialized:FinishedMpiInit Concluded:AbortedWithZero
    Outlived:WrapperWentOn Present:RollCallAnswer Unyielding:InterruptIgnored Freeze:FreezeStep
    Frozen:StepFrozen Heeded:NoticeHeeded Grouped:ProcessGroup Cold:ColdStart Trouble:Warn
    Finishing:NeedsTime Clean:CleanedUp Again:RestartInPlace Mustered:HostsChanged Vet:CheckHost
    Vetted:HostChecked Announce:RunHook Announced:HookDone Note:RecordCauses Hurry:RequeueNow
    Abandon:CancelCommand Renew:RestartCalled Disagreed:HostDisagrees echo:by_peer
"""
TODAY = dict(pair.split(":") for pair in RENAMED.split())


def replay(document):
    """Returns the rules as the trace leaves them, and the differences."""
    settings = document["settings"]
    if document["release"] == "0.2.0":  # in which a job was served unless it had --each
        settings = settings | {"serve": not settings.get("each")}
    run = Run(Settings(**settings), Form(**document["form"]), document["at"])
    differences = []
    for _, entries in groupby(document["first"] + document["last"], key=lambda e: e["step"]):
        entries = list(entries)
        now, events = entries[0]["at"], [event_of(e) for e in entries if "from" in e]
        run.contact.ping_at = inf  # the trace has no beats, but what their silence said
        orders = [(rank, type(order).__name__) for rank, order in run.step(now, events)[1]]
        then = [(e["to"], today(e["kind"])) for e in entries if "to" in e and e["kind"] != "HangUp"]
        if orders != then:
            differences.append(f"at {now:.3f} the job had {then}, and the rules give {orders}")
    return run, differences


def event_of(entry):
    kind = getattr(p, today(entry["kind"]), None) or getattr(stages, today(entry["kind"]))
    return entry["from"], kind(**{today(name): value for name, value in entry["fields"].items()})


def today(name):
    return TODAY.get(name, name)


if __name__ == "__main__":
    document = trace.load(sys.argv[1])
    run, differences = replay(document)
    if document["omitted"]:
        print(f"{document['omitted']} entries are left out, so what follows them may differ")
    print(*differences, run.attempt.verdict(), sep="\n")
    sys.exit(bool(differences))
