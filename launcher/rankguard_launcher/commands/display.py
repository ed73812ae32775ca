"""Lines for a terminal. All text passes through here, since much of it is the job's own."""

import json
import os
from collections.abc import Sequence

import click

from rankguard_launcher.model.text import printable

_COLOURS = {
    **dict.fromkeys(("FINISHED", "ok"), "green"),
    **dict.fromkeys(("FAILED", "GONE", "problem"), "red"),
    **dict.fromkeys(("KILLED", "UNREACHABLE", "warning"), "yellow"),
    "RUNNING": "cyan",
}


def _cell(text: str, width: int = 0) -> str:
    colour = None if os.environ.get("NO_COLOR") else _COLOURS.get(text)
    padded = printable(text).ljust(width)
    return click.style(padded, fg=colour) if colour else padded  # click drops it off a terminal


def show(text: str = "") -> None:
    for line in text.split("\n"):
        click.echo(printable(line))


def show_json(value: object) -> None:
    click.echo(json.dumps(value))  # on one line, so that several hosts' do not mix


def table(rows: Sequence[Sequence[object]]) -> None:
    texts = [["-" if value is None else str(value) for value in row] for row in rows]
    widths = [max(len(printable(text)) for text in column) for column in zip(*texts, strict=True)]
    for row in texts:
        click.echo("  ".join(map(_cell, row, [*widths[:-1], 0])).rstrip())
