"""The page's attempts over time, and where the time went."""

import time
from collections import defaultdict
from collections.abc import Iterator

from rankguard_launcher.commands import attempts
from rankguard_launcher.commands.jobs import Record
from rankguard_launcher.commands.page import markup
from rankguard_launcher.commands.page.markup import Html, join, tag
from rankguard_launcher.model import hardware, text
from rankguard_launcher.model import verdict as v
from rankguard_launcher.sinks.timeline import epoch_of

_USES = {
    "progress": "Making progress",
    "starting": "Before the first progress",
    "unsaved": "Work that was not saved",
    "ending": "Failing or shutting down",
    "between": "Waiting to restart",
    "running": "Running, with no sign of progress",
}
_CAUSES = {
    v.NODE_LOST: "Host lost",
    v.PROBE_FAILED: "Probe failed",
    v.STALL: "Hang",
    v.DEADLINE: "Deadline",
    v.SETUP_FAILED: "Set-up failed",
    v.OUTPUT_FAILED: "Output failed",
    v.SIGNAL: "Signal",
    v.NOTICE: "Asked to stop",
}
_TICKS = (1, 5, 15, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, 86400, 7 * 86400, 30 * 86400)


def duration(seconds: float) -> str:
    return text.duration(max(seconds, 0)) if seconds < 172_800 else f"{seconds / 86400:.3g} days"


class Timeline:
    def __init__(self, record: Record, status: str) -> None:
        self._record, self._attempts = record, record.get("attempts", [])
        self._start = epoch_of(record["started_at"])
        ends = [one["finished_at"] for one in self._attempts] + [record.get("finished_at")]
        self._end = max(map(epoch_of, filter(None, ends)), default=self._start)
        self._end = time.time() if status == "RUNNING" else self._end
        self._length = max(self._end - self._start, 0.001)
        self._stretches = [one for one in self._cut_up() if one[2] > one[1]]
        self._spent: dict[str, float] = defaultdict(float)
        for use, begin, end in self._stretches:
            self._spent[use] += end - begin

    def share_of_progress(self) -> str | None:
        is_known = self._spent["progress"] and self._spent["running"] < self._length / 100
        return f"{self._spent['progress'] / self._length:.0%}" if is_known else None

    def attempts(self) -> Html | None:
        if not self._stretches:
            return None
        bar = (self._placed(f"i.{use}", begin, end) for use, begin, end in self._stretches)
        rows = [self._row("The job", tag("div.track.whole", *bar))]
        for name, numbers in self._by_cause().items():
            marks = (self._mark(number) for number in numbers)
            rows.append(self._row(f"{name} ({len(numbers)})", tag("div.track", *marks)))
        titles = "Attempt", "Ended after", "Time lost", "Exit code", "Cause"
        latest_first = list(map(self._table_row, range(len(self._attempts))))[::-1]
        return markup.section(
            "Attempts",
            *rows,
            self._row("", tag("div.axis", *self._ticks())),
            markup.legend({use: words for use, words in _USES.items() if self._spent[use]}),
            markup.long_table(titles, latest_first, "earlier attempts") if latest_first else None,
        )

    def where_the_time_went(self) -> Html:
        uses = [(words, self._spent[use], use) for use, words in _USES.items() if self._spent[use]]
        lost = [
            (name, sum(map(self._lost, numbers)), "failed")
            for name, numbers in self._by_cause().items()
            if name not in (_CAUSES[v.SIGNAL], _CAUSES[v.NOTICE])
        ]
        seconds = self._record["seconds"]
        names_phases = seconds.keys() - {"startup", "other", "shutdown"}
        phases = [(name, spent, "running") for name, spent in seconds.items() if names_phases]
        charts = {
            "All the time": uses,
            "Time lost, by cause": lost,
            "By the program's phases": phases,
        }
        parts = (self._bars(title, rows) for title, rows in charts.items())
        note = "A failure loses the time from its last saved progress until progress begins again."
        return markup.section(
            "Where the time went", tag("div.columns", *parts), tag("p.note", note) if lost else None
        )

    def _cut_up(self) -> Iterator[tuple[str, float, float]]:
        """Each instant has one use, even if the clocks of two hosts have differed."""
        at = self._start
        for attempt in self._attempts:
            ended = epoch_of(attempt["finished_at"])
            ends = [("between", epoch_of(attempt.get("started_at", self._record["started_at"])))]
            if first := attempt.get("first_progress_at"):
                saved = (attempts.progress_of(attempt) or (0, 0))[1]
                last = epoch_of(attempt.get("last_progress_at") or first)
                ends += [("starting", epoch_of(first)), ("progress", saved), ("unsaved", last)]
                ends.append(("ending", ended))
            else:
                ends.append(("running", ended))
            for use, end in ends:
                yield use, at, (at := max(at, min(end, ended)))
        has_ended = self._attempts and self._record.get("finished_at")
        yield "ending" if has_ended else "running", at, self._end

    def _by_cause(self) -> dict[str, list[int]]:
        """The commonest first."""
        numbers = defaultdict(list)
        for number, attempt in enumerate(self._attempts):
            if cause := attempt["cause"]:
                name = _CAUSES.get(cause["kind"], "Program failed")
                numbers["Hardware fault" if hardware.says_fault(cause["message"]) else name].append(
                    number
                )
        return dict(sorted(numbers.items(), key=lambda pair: -len(pair[1])))

    def _lost(self, number: int) -> float:
        is_timed = "first_progress_at" in self._attempts[number]
        return max(attempts.time_lost(self._record, number), 0) if is_timed else 0

    def _table_row(self, number: int) -> tuple[object, ...]:
        attempt = self._attempts[number]
        cause, lost = attempt["cause"], attempt["cause"] and self._lost(number)
        return (
            number + 1,
            duration(epoch_of(attempt["finished_at"]) - self._start),
            duration(lost) if lost else "",
            attempt["exit_code"],
            attempts.headline_of(cause) if cause else "finished",
        )

    def _mark(self, number: int) -> Html:
        attempt = self._attempts[number]
        words = f"Attempt {number + 1}: {attempts.headline_of(attempt['cause'])}"
        left = self._percent(epoch_of(attempt["finished_at"]) - self._start)
        return tag("i.mark.failed", style=f"left:{left}", title=words)

    def _placed(self, name: str, begin: float, end: float) -> Html:
        style = f"left:{self._percent(begin - self._start)};width:{self._percent(end - begin)}"
        return tag(name, style=style)

    def _ticks(self) -> Iterator[Html]:
        step = next((one for one in _TICKS if self._length / one <= 8), self._length / 8)
        for number in range(int(self._length / step * 0.96) + 1):
            at = number * step
            words = text.count(int(at // 86400), "day") if step >= 86400 else duration(at)
            yield tag("span", words if at else "0", style=f"left:{self._percent(at)}")

    def _bars(self, title: str, rows: list[tuple[str, float, str]]) -> Html | None:
        rows = sorted((row for row in rows if row[1] > 0), key=lambda row: -row[1])
        lines = [
            join(
                [
                    tag("span", name),
                    tag(
                        "div.bar", tag(f"i.{kind}", style=f"width:{100 * spent / rows[0][1]:.2f}%")
                    ),
                    tag("span.figure", f"{duration(spent)}, {spent / self._length:.0%}"),
                ]
            )
            for name, spent, kind in rows
        ]
        shown, more = tag("div.bars", *lines[:8]), lines[8:]
        rest = markup.folded(f"{len(more)} more", tag("div.bars", *more)) if more else None
        return tag("div", tag("h3", title), shown, rest) if rows else None

    def _percent(self, seconds: float) -> str:
        return f"{min(max(100 * seconds / self._length, 0), 100):.3f}%"

    @staticmethod
    def _row(name: str, track: Html) -> Html:
        return tag("div.lane", tag("span", name), track)
