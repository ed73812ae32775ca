"""`rankguard report --hosts`: the hosts on which jobs have failed, over all the records."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from rankguard_launcher.commands import display
from rankguard_launcher.commands.jobs import Record
from rankguard_launcher.model import hardware, text
from rankguard_launcher.model import verdict as v

_NOT_OF_HOSTS = (v.SIGNAL, v.NOTICE, v.SETUP_FAILED)


def by_host(records: Iterable[Record]) -> list[dict[str, Any]]:
    """The hosts that have been a first cause or had a hardware fault, the worst first."""
    faults: dict[str, Counter[str]] = defaultdict(Counter)
    wording: dict[tuple[str, str], str] = {}  # the fullest, for each host's fault
    kinds: dict[str, Counter[str]] = defaultdict(Counter)
    used: Counter[str] = Counter()
    latest: dict[str, str] = {}
    refusals: dict[str, Counter[str]] = defaultdict(Counter)  # as a spare
    for record in records:
        ran_on = {host for one in record.get("attempts", []) for host in one.get("hosts", [])}
        for host in record.get("left_out", {}).keys() - ran_on:
            refusals[host][record["left_out"][host]] += 1
            latest[host] = max(latest.get(host, ""), record["started_at"])
        faulty = set()  # the attempts in which hardware failed, whichever rank then failed first
        counted = set()
        for event in record.get("hardware", []):
            if event["kind"] in (hardware.FAULT, hardware.TRANSIENT):
                host, what = event["host"], f"{event['device']} {event['what']}"
                fault = what.partition(" (Xid ")[0]  # the driver may also report it with no Xid
                wording[host, fault] = max(wording.get((host, fault), ""), what, key=len)
                faults[host][fault] += (event["attempt"], host, fault) not in counted
                counted.add((event["attempt"], host, fault))
                latest[host] = max(latest.get(host, ""), event["at"])
                faulty.add((event["attempt"], host))
        struck = defaultdict(set)  # an error that has followed its rank is no host's fault
        for cause in filter(None, (attempt["cause"] for attempt in record.get("attempts", []))):
            struck[_error(cause)].add(cause["host"])
        for number, attempt in enumerate(record.get("attempts", []), 1):
            cause = attempt["cause"] or {}
            host = cause.get("host") if cause.get("kind") not in _NOT_OF_HOSTS else None
            if (number, host) not in faulty and hardware.says_fault(cause.get("message", "")):
                host = None
            used.update({*attempt.get("hosts", []), *filter(None, [host])})
            if host and not (_error(cause) and len(struck[_error(cause)]) > 1):
                kinds[host][cause["kind"]] += 1
                latest[host] = max(latest.get(host, ""), attempt["finished_at"])
    hosts = sorted(
        {*kinds, *faults, *refusals}, key=lambda h: (-faults[h].total(), -kinds[h].total(), h)
    )
    return [
        {"host": host, "first_causes": kinds[host].total(), "attempts": used[host]}
        | {"kinds": dict(kinds[host].most_common()), "latest": latest[host]}
        | {"hardware": {wording[host, fault]: n for fault, n in faults[host].most_common()}}
        | {"refused": dict(refusals[host])}
        for host in hosts
    ]


def _error(cause: Record) -> object:
    return v.error_of(cause["kind"], cause["rank"], cause["message"])


def show_hosts(rows: list[dict[str, Any]]) -> None:
    if not rows:
        display.show("in the records that are kept, no job failed because of a host")
        return
    table: list[tuple[object, ...]] = [("HOST", "FAILURES", "ATTEMPTS", "LATEST", "CAUSES")]
    for row in rows:
        kinds = ", ".join(f"{count} {kind}" for kind, count in row["kinds"].items())
        table.append((row["host"], row["first_causes"], row["attempts"], row["latest"], kinds))
    display.table(table)
    for row in rows:
        for what, count in row["hardware"].items():
            display.show(f"hardware fault on {row['host']}: {what}, {text.count(count, 'time')}")
        for why, count in row["refused"].items():
            display.show(
                f"{row['host']} was refused as a spare, {text.count(count, 'time')}: {why}"
            )
    if any(row["kinds"].keys() - v.OF_HOSTS for row in rows):
        display.show("FAILURES counts the attempts whose cause names that host.")
        display.show("That can be the program's own fault, so compare the hosts with each other.")
