"""The settings, as flags of a command."""

import os
from typing import Any

import click

from rankguard_launcher.commands import options
from rankguard_launcher.model.settings import OFF, Settings


def setting_flags() -> list[click.Parameter]:
    flags: list[click.Parameter] = []
    for option in options.OPTIONS:
        default = getattr(Settings, option.name)
        if option.metavar == "TIME" and default:
            default = "off" if default == OFF else f"{default}s"
        help = option.help + (f"  [{default}]" if default else "")
        if option.metavar:
            flags.append(click.Option([option.flag], metavar=option.metavar, help=help))
        else:
            flags.append(click.Option([option.flag], is_flag=True, help=help))
    return flags


def read_settings(flags: dict[str, Any]) -> options.Reading:
    texts = {name: "on" if value is True else value or None for name, value in flags.items()}
    return options.read(texts, os.environ)
