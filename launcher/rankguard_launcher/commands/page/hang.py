"""The page's account of a hang: who waited for whom, and the stacks."""

import re

from rankguard_launcher.commands.jobs import Record
from rankguard_launcher.commands.page import markup
from rankguard_launcher.commands.page.markup import Html, join, tag
from rankguard_launcher.model import text
from rankguard_launcher.rules.hang.stacks import grouped, innermost, main
from rankguard_launcher.sinks import store
from rankguard_launcher.system import files

_OPEN, _SHOWN = 3, 100  # groups of stacks


def waits(record: Record) -> Html | None:
    if not (groups := record.get("waits")):
        return None
    number, cycle = record.get("waits_in_attempt"), record.get("deadlock", [])
    ended = [one["cause"] or {} for one in record.get("attempts", [])[: number or 0]]
    culprit = ended[-1].get("rank") if len(ended) == number else None
    at_fault = set(map(str, cycle or [culprit]))

    def ranks(ranges: str | None) -> Html:
        if not ranges:
            return tag("span.ranks.unknown", "not known")
        noun = "rank" if ranges.isdecimal() else "ranks"
        return tag("span.ranks.culprit" if ranges in at_fault else "span.ranks", f"{noun} {ranges}")

    rows = [
        join([ranks(one["ranks"]), tag("span.arrow", f"in {one['in']}"), ranks(one["for"])])
        for one in sorted(groups, key=lambda one: one["for"] not in at_fault)
    ]
    notes = ["Each arrow leads from the ranks that waited to the ranks that they waited for."]
    notes += [f"This is the latest hang, in attempt {number}."] if number else []
    chain = " \N{RIGHTWARDS ARROW} ".join(map(str, [*cycle, *cycle[:1]]))
    return markup.section(
        "Who waited for whom",
        tag("p.note", " ".join(notes)),
        tag("p", tag("strong", "Deadlock: "), f"rank {chain}") if cycle else None,
        tag("div.waits", *rows),
    )


def stacks(record: Record) -> Html | None:
    if not (path := record.get("stacks")) or not path.endswith(store.STACKS):
        return None
    try:
        contents = files.read(path).decode(errors="replace")
    except OSError as error:
        why = f"The stacks are in {path}, which cannot be read here: {error.strerror or error}."
        return markup.section("Stacks", tag("p.note", why))
    _, *parts = re.split(r"(?m)^# (\d{4}-\S+Z, at .*)\n", contents)
    occasions = list(zip(parts[::2], parts[1::2], strict=True))[::-1]
    return markup.section(
        "Stacks",
        tag("p.note", "Ranks with the same stack are shown together. The rarest stack is first."),
        *(
            markup.folded(when, *_groups(body), is_open=number == 0)
            for number, (when, body) in enumerate(occasions)
        ),
    )


def _groups(body: str) -> list[Html]:
    _, *parts = re.split(r"(?m)^== (?:rank ([0-9]{1,9})|the task) ==\n", body)
    pairs = [(rank, stack.rstrip()) for rank, stack in zip(parts[::2], parts[1::2], strict=True)]
    by_rank = {int(rank): {"stack": stack} for rank, stack in pairs if rank}
    groups = [("The task", stack) for rank, stack in pairs if not rank]
    groups += [(text.ranks(ranks).capitalize(), stack) for ranks, stack in grouped(by_rank)]
    if len(groups) > _SHOWN:  # the commonest, which is the last, shows what is normal
        hidden = f"{len(groups) - _SHOWN} more stacks are in the file that the record names."
        groups[_SHOWN - 1 : -1] = [("Other ranks", hidden)]
    return [
        markup.folded(
            join([tag("strong", who), " ", tag("code", ":".join(innermost(main(stack))))]),
            tag("pre", stack),
            is_open=number < _OPEN,
        )
        for number, (who, stack) in enumerate(groups)
    ]
