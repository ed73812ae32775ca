"""What --help says about a job, and how a shell completes a job's command line."""

from typing import Any

import click
from click.shell_completion import CompletionItem

from rankguard_launcher.commands.flags import SUBCOMMANDS
from rankguard_launcher.commands.option_table import BY_TASK, OPTIONS

_PATHS = ("FILE", "DIR", "PATH", "CMD")
_HELP = """Run a job on many ranks. If one fails, end them all and say which it was.

\b
  rankguard srun -N 2 -n 16 ./solver     in front of srun or mpirun
  srun -n 16 rankguard ./solver          inside srun or mpirun
  rankguard -n 4 python train.py         on this machine
  rankguard -n 4 --serve python task.py  once; it sends work to the ranks

To look at a job: rankguard status, stacks, logs or report. To end one: rankguard stop.
To check this host: rankguard doctor. Each has its own --help.
"""
_EPILOG = """You can also set --some-name with the variable RANKGUARD_SOME_NAME, or with the key
some-name in the --config file. Write a TIME as 90, 90s, 5m, 1h30m, 2d or 01:30:00, or write off.
Defaults are in brackets.
"""


class _GroupedHelp(click.Command):
    """Its --help lists the flags by task."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {param.name: param.get_help_record(ctx) for param in self.get_params(ctx)}
        tasks = {task: [option.name for option in some] for task, some in BY_TASK.items()}
        tasks["Most jobs"].insert(0, "count")
        for task, names in (tasks | {"This program": ["version", "help"]}).items():
            with formatter.section(task):
                formatter.write_dl([row for name in names if (row := rows.get(name))], 26)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """After the job's command has begun, a flag would not be ours."""
        return [] if ctx.params["command"] else super().shell_complete(ctx, incomplete)


def job_command() -> click.Command:
    """It is never run. flags.py reads a job's flags."""
    parameters: list[click.Parameter] = [
        click.Option(["-n", "count"], metavar="N", help="Start N ranks on this machine."),
        click.Option(["--version"], is_flag=True, help="Show the version and exit."),
        click.Argument(["command"], nargs=-1, shell_complete=_complete_command),
    ]
    for option in OPTIONS:
        words = option.help + f"  [{option.default}]" * bool(option.default)
        kind: dict[str, Any] = {"metavar": option.metavar} if option.metavar else {"is_flag": True}
        kind |= {"type": click.Path()} if option.metavar in _PATHS else {}
        parameters.append(click.Option([option.flag], help=words, **kind))
    context = {"allow_interspersed_args": False, "help_option_names": []}
    command = _GroupedHelp("rankguard", context, params=parameters, help=_HELP, epilog=_EPILOG)
    return click.help_option("-h", "--help")(command)


def _complete_command(
    context: click.Context, _: click.Parameter, typed: str
) -> list[CompletionItem]:
    names = () if context.params["command"] else SUBCOMMANDS
    subcommands = [CompletionItem(name) for name in names if name.startswith(typed)]
    return subcommands or [CompletionItem(typed, type="file")]
