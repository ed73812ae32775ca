"""The page's map of hosts and ranks, which marks the failed and the slow."""

import re
from collections import Counter, defaultdict

from rankguard_launcher.commands.jobs import Record
from rankguard_launcher.commands.page import markup
from rankguard_launcher.commands.page.markup import Html, tag
from rankguard_launcher.model import hardware, text
from rankguard_launcher.model import verdict as v

_MOST_NAMED = 48  # with more hosts than this, the map has no names
_MOST_ROOMY = 400  # and with more than this, smaller squares
_MOST_DRAWN = 20_000  # with more ranks than this, it has one square for each host
_MEANINGS = {
    "well": "Not singled out",
    "failed": "Failed first, or was lost",
    "hardware": "Hardware fault",
    "slow": "Slow",
    "unused": "Not in the latest attempt",
}


class _Host:
    def __init__(self) -> None:
        self.ranks = ""  # in the latest attempt
        self.is_used = False
        self.failures: Counter[int | None] = Counter()  # by rank
        self.losses = 0
        self.slow: dict[int, str] = {}
        self.faults: Counter[str] = Counter()
        self.other_events: Counter[str] = Counter()

    @property
    def kind(self) -> str:
        marks = {"hardware": self.faults, "failed": self.failures or self.losses, "slow": self.slow}
        return next((kind for kind, has in marks.items() if has), "")

    def troubles(self) -> list[str]:
        events = [*self.faults.items(), *self.other_events.items()]
        found = [what + f", in {count} attempts" * (count > 1) for what, count in events]
        found += [f"the host was lost in {text.count(self.losses, 'attempt')}"] * bool(self.losses)
        if count := self.failures.total():
            ranks = [rank for rank in self.failures if rank is not None]
            who = text.ranks(ranks) if ranks else "it"
            found.append(f"{who} failed first in {text.count(count, 'attempt')}")
        return found + list(self.slow.values())


def hosts_and_ranks(record: Record) -> Html | None:
    if not (hosts := _gather(record)):
        return None
    draws_ranks = (record.get("ranks") or 0) <= _MOST_DRAWN
    is_named = len(hosts) <= _MOST_NAMED
    tiles = (_tile(name, host, is_named, draws_ranks) for name, host in hosts.items())
    worst_first = sorted(hosts.items(), key=lambda pair: _badness(pair[1]), reverse=True)
    why = record.get("left_out", {})
    rows = [
        (name, host.ranks if host.is_used else "left out", "; ".join(troubles) or why.get(name))
        for name, host in worst_first
        if (troubles := host.troubles()) or name in (*why, *record.get("excluded", ()))
    ]
    kinds = {"well", *(host.kind for host in hosts.values())}
    kinds |= {"slow" for host in hosts.values() if host.slow}
    kinds |= {"unused" for host in hosts.values() if not host.is_used}
    titles = "Host", "Its latest ranks", "What happened"
    return markup.section(
        "Hosts and ranks",
        tag(
            "p.note", "Each box is a host" + ", and each square in it is a rank" * draws_ranks + "."
        ),
        tag("div.map" + (".named" if is_named else ".roomy" * (len(hosts) <= _MOST_ROOMY)), *tiles),
        markup.legend({kind: words for kind, words in _MEANINGS.items() if kind in kinds}),
        markup.long_table(titles, rows, "more hosts") if rows else None,
    )


def _gather(record: Record) -> dict[str, _Host]:
    hosts: dict[str, _Host] = defaultdict(_Host)
    attempts = record.get("attempts", [])
    latest = attempts[-1].get("hosts", []) if attempts else []  # an older record has no placement
    for name, ranks in (record.get("placement") or dict.fromkeys(latest, "")).items():
        hosts[name].ranks, hosts[name].is_used = ranks, True
    for cause in filter(None, [one["cause"] for one in attempts] or [record.get("cause")]):
        is_its_own = cause["kind"] not in (v.SIGNAL, v.NOTICE)
        if cause["host"] and cause["kind"] == v.NODE_LOST:
            hosts[cause["host"]].losses += 1
        elif cause["host"] and is_its_own and not hardware.says_fault(cause["message"]):
            hosts[cause["host"]].failures[cause["rank"]] += 1
    for event in record.get("hardware", []):
        host, is_fault = hosts[event["host"]], event["kind"] in (hardware.FAULT, hardware.TRANSIENT)
        (host.faults if is_fault else host.other_events)[f"{event['device']} {event['what']}"] += 1
    for slow in record.get("slow_ranks", []):
        words = f"rank {slow['rank']} took {slow['ratio']} times as long as the rest"
        hosts[slow["host"]].slow[slow["rank"]] = words + (
            f" ({slow['reason']})" if "reason" in slow else ""
        )
    return {
        name: hosts[name]
        for name in (*hosts, *record.get("excluded", []), *record.get("left_out", {}))
    }


def _badness(host: _Host) -> tuple[int, ...]:
    return host.faults.total(), len(host.slow), host.losses + host.failures.total()


def _tile(name: str, host: _Host, is_named: bool, draws_ranks: bool) -> Html:
    squares = [
        tag("i.failed" if rank in host.failures else "i.slow" if rank in host.slow else "i")
        for rank in (_numbers(host.ranks) if draws_ranks else ())
    ]
    classes = ["div.host", *filter(None, [host.kind, "unused" * (not host.is_used)])]
    about = [f"{name}: ranks {host.ranks}" if host.ranks else name, *host.troubles()]
    label = tag("span", name) if is_named else None
    return tag(".".join(classes), label, tag("div", *squares or [tag("i")]), title="\n".join(about))


def _numbers(ranges: str) -> list[int]:
    runs = re.findall(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", ranges)
    return [n for a, b in runs for n in range(int(a), int(b or a) + 1)[:_MOST_DRAWN]]
