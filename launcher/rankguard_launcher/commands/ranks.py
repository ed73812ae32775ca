"""The table of a running job's ranks."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from rankguard_launcher.commands import display
from rankguard_launcher.model import text

_MAX_ROWS, _HOSTS_SHOWN = 20, 8
Rank = dict[str, Any]
# A fact, its column, how to spell it, and its unit. The last four appear only if a rank has them.
_FIGURES: list[tuple[str, str, Callable[[Any], str], str]] = [
    ("step", "STEP", str, ""),
    ("quiet_for", "QUIET", "{:.0f}".format, " s"),
    ("cpu_percent", "CPU", "{:.0f}".format, "%"),
    ("memory_bytes", "MEMORY", lambda size: str(size >> 20), " MiB"),
    ("rate", "RATE", lambda rate: f"{rate:.{1 if rate < 100 else 0}f}", "/s"),
    ("mpi_percent", "IN MPI", str, "%"),
    ("gpu_percent", "GPU", str, "%"),
    ("gpu_memory_bytes", "GPU MEMORY", lambda size: str(size >> 20), " MiB"),
]


def show(view: dict[str, Any]) -> None:
    """A job of an earlier release tells only its stage and its ranks."""
    slow = view.get("slow_ranks", [])
    display.show(f"{view['id']} is {view['stage'].replace('joining', 'starting')}")
    if source := view.get("progress"):
        troubles = (rank.get("torch_trouble") for rank in view["ranks"])
        trouble = next(filter(None, troubles), "")
        why = f", since this PyTorch's collectives cannot be read ({trouble})" if trouble else ""
        display.show(f"progress is judged by {source}{why}")
    if not view["stage"].startswith(("waiting", "checking")):  # between attempts there are none
        show_ranks(view["ranks"], {entry["rank"] for entry in slow})
    for entry in slow[:_HOSTS_SHOWN]:
        display.show(f"slow: {slow_rank(entry)}")
    throttled = {(one["host"], one["throttled"]) for one in view["ranks"] if "throttled" in one}
    for host, words in sorted(throttled)[:_HOSTS_SHOWN]:
        display.show(f"on {host}, {words}")


def slow_rank(entry: dict[str, Any]) -> str:
    who = f"rank {entry['rank']} on {entry['host']}"
    why = f". The likely reason: {entry['reason']}" if "reason" in entry else ""
    return f"{who} takes {entry['ratio']} times as long as the rest{why}"


def _state(rank: Rank, slow: Collection[int]) -> str:
    if not rank["answered"]:
        return "no answer"
    running = "slow" if rank["rank"] in slow else "running"
    return "stopped" if rank["stopped"] else running if rank["running"] else "not running"


def show_ranks(ranks: list[Rank], slow: Collection[int] = ()) -> None:
    """Ranks in the same state fold into one row; by host and by step too, while that fits."""
    few_hosts = len({rank["host"] for rank in ranks}) <= _HOSTS_SHOWN
    groups: dict[tuple[Any, ...], list[Rank]] = defaultdict(list)
    for by_host, by_step in itertools.product((few_hosts, False), (True, False)):
        groups.clear()
        for rank in ranks:
            key = (
                _state(rank, slow),
                rank.get("phase"),
                by_host and rank["host"],
                by_step and (rank.get("step"), "gpu_memory_bytes" in rank and rank["rank"]),
            )
            groups[key].append(rank)
        if len(groups) <= _MAX_ROWS:
            break
    figures = [f for n, f in enumerate(_FIGURES) if n < 4 or any(f[0] in rank for rank in ranks)]
    rows: list[tuple[object, ...]] = [("RANKS", "HOST", "STATE", "PHASE", *(f[1] for f in figures))]
    for (state, phase, _, _), members in list(groups.items())[:_MAX_ROWS]:
        hosts = list(dict.fromkeys(rank["host"] for rank in members))
        rows.append(
            (
                text.ranges(rank["rank"] for rank in members),
                ",".join(hosts) if len(hosts) <= 2 else f"{len(hosts)} hosts",
                state,
                phase and phase[:30],
                *(_span(members, fact, spell, unit) for fact, _, spell, unit in figures),
            )
        )
    display.table(rows)
    if len(groups) > _MAX_ROWS:
        display.show(f"and {len(groups) - _MAX_ROWS} more groups; --json has every rank")


def _span(ranks: list[Rank], fact: str, spell: Callable[[Any], str], unit: str = "") -> str | None:
    values = [rank[fact] for rank in ranks if rank.get(fact) is not None]
    return (
        "-".join(dict.fromkeys(map(spell, (min(values), max(values))))) + unit if values else None
    )
