"""The settings, as flags of a command."""

import os
from collections.abc import Container
from typing import Any

import click

from rankguard_launcher.commands import options
from rankguard_launcher.commands.option_table import BY_TASK, OPTIONS


class GroupedHelp(click.Command):
    """Its --help lists the flags by task."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {param.name: param.get_help_record(ctx) for param in self.get_params(ctx)}
        tasks = {task: [option.name for option in some] for task, some in BY_TASK.items()}
        tasks["Most jobs"].insert(0, "count")
        for task, names in (tasks | {"This program": ["version", "help"]}).items():
            with formatter.section(task):
                formatter.write_dl([row for name in names if (row := rows.get(name))], 26)


def setting_flags(shown: Container[str] | None = None) -> list[click.Parameter]:
    """All are taken, but --help lists only those that are `shown`."""
    flags: list[click.Parameter] = []
    for option in OPTIONS:
        help = option.help + f"  [{option.default}]" * bool(option.default)
        kind: dict[str, Any] = {"metavar": option.metavar} if option.metavar else {"is_flag": True}
        is_hidden = shown is not None and option.name not in shown
        flags.append(click.Option([option.flag], help=help, hidden=is_hidden, **kind))
    return flags


def read_settings(flags: dict[str, Any]) -> options.Reading:
    texts = {name: "on" if value is True else value or None for name, value in flags.items()}
    reading = options.read(texts, os.environ)
    if reading.settings.nnodes or reading.settings.nproc_per_node:
        from rankguard_launcher.sites import operators

        if offers := operators.offers(os.environ):
            return options.read(texts, os.environ, offers)
    return reading
