"""The settings, as flags of a command."""

import os
from typing import Any

import click

from rankguard_launcher.commands import options
from rankguard_launcher.model.settings import OFF, Settings


class GroupedHelp(click.Command):
    """Its --help lists the flags by task."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {param.name: param.get_help_record(ctx) for param in self.get_params(ctx)}
        tasks = {task: [option.name for option in some] for task, some in options.BY_TASK.items()}
        tasks["Most jobs"].insert(0, "count")
        for task, names in (tasks | {"This program": ["as_json", "version", "help"]}).items():
            with formatter.section(task):
                formatter.write_dl([row for name in names if (row := rows.get(name))], 26)


def setting_flags() -> list[click.Parameter]:
    flags: list[click.Parameter] = []
    for option in options.OPTIONS:
        default = getattr(Settings, option.name)
        if option.metavar == "TIME" and default:
            default = "off" if default == OFF else f"{default}s"
        default = "on" if default is True else default
        help = option.help + (f"  [{default}]" if default else "")
        if option.metavar:
            flags.append(click.Option([option.flag], metavar=option.metavar, help=help))
        else:
            flags.append(click.Option([option.flag], is_flag=True, help=help))
    return flags


def read_settings(flags: dict[str, Any]) -> options.Reading:
    texts = {name: "on" if value is True else value or None for name, value in flags.items()}
    reading = options.read(texts, os.environ)
    if reading.settings.nnodes or reading.settings.nproc_per_node:
        from rankguard_launcher.sites import operators

        if offers := operators.offers(os.environ):
            return options.read(texts, os.environ, offers)
    return reading
