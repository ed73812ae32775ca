"""Prints the stages for docs/design.md: words from the code, and moves from the simulator."""

from collections import defaultdict
from typing import get_args
from unittest import mock

from simulate import survey

from rankguard_launcher.rules import host
from rankguard_launcher.rules.attempt import state as job
from rankguard_launcher.rules.rank import state as rank
from rankguard_launcher.rules.run import state as run

STAGES = {"Stage of a run": run.stages, "Stage of an attempt": job.stages}
STAGES |= {"Stage of a rank": rank.stages, "Stage of a host's command": host}


def tables(seeds=10_000):
    leads_to = defaultdict(set)

    def watch(party, name, value):
        if name == "stage":
            leads_to[type(vars(party).get(name))].add(type(value))
        vars(party)[name] = value

    with (
        mock.patch.object(run.State, "__setattr__", watch),
        mock.patch.object(job.State, "__setattr__", watch),
        mock.patch.object(rank.State, "__setattr__", watch),
        mock.patch.object(host.Host, "__setattr__", watch),
    ):
        _, first_seeds = survey(range(seeds))
    assert not any(ending.startswith("BROKEN") for ending in first_seeds), first_seeds
    for stage in leads_to.keys() - {run.stages.Recording, run.stages.Requeueing}:
        leads_to[stage].discard(run.stages.Done)  # the page says that once, for all of them
    for title, party in STAGES.items():
        stages = get_args(party.Stage)
        lines = [f"| {title} | What happens | Leads to |", "|---|---|---|"]
        for stage in stages:
            after = ", ".join(s.__name__ for s in stages if s in leads_to[stage] - {stage})
            lines.append(f"| {stage.__name__} | {stage.__doc__.removesuffix('.')} | {after} |")
        yield "\n".join(lines)


if __name__ == "__main__":
    print(*tables(), sep="\n\n")
