"""Finding where srun's or mpirun's options end and the job's command begins.

A word that we leave to the launcher by mistake could be run by it, with no supervisor. So a word is
taken for the value of an unknown option only if it is no program, and a `--` ends the options.
"""

import os
from collections.abc import Container
from itertools import pairwise
from typing import NamedTuple

from rankguard_launcher.model.text import Refusal
from rankguard_launcher.system import programs

LAUNCHERS = ("srun", "mpirun", "mpiexec", "orterun", "prterun", "oshrun")
_OTHERS = (
    *("aprun", "ccc_mprun", "flux mini", "flux run", "flux submit", "ibrun", "jsrun", "lrun"),
    *("mpiexec_mpt", "mpirun_rsh", "salloc", "sbatch"),
)
_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
_MANY_PROGRAMS = ("multi-prog", "configfile", "app")
_COPY_THE_PROGRAM = ("bcast", "preload-binary", "transfer")


class Option(NamedTuple):
    name: str
    words: list[str]

    @property
    def value(self) -> str:
        return self.words[-1] if self.words[1:] else self.words[0].partition("=")[2]


class CommandLine(NamedTuple):
    wrappers: list[str]  # such as `env A=1` or `time`
    launcher: str
    options: list[Option]
    command: list[str]

    def value(self, *names: str) -> str:
        return next((option.value for option in self.options[::-1] if option.name in names), "")


def launcher_of(words: list[str]) -> str:
    """The launcher that this command is, if we know its options."""
    program = programs.unwrapped(words)[0]
    return program if os.path.basename(program).partition(".")[0] in LAUNCHERS else ""


def other_launcher_of(words: list[str]) -> str:
    program, *arguments = programs.unwrapped(words)
    name = os.path.basename(program)
    return next((n for n in (name, " ".join([name, *arguments[:1]])) if n in _OTHERS), "")


def is_srun(program: str) -> bool:
    return os.path.basename(program) == "srun"


def is_torchrun(words: list[str]) -> bool:
    words = programs.unwrapped(words)
    modules = [word for flag, word in pairwise(words[:4]) if flag == "-m"]
    return any(name in _TORCHRUN for name in (os.path.basename(words[0]), *modules))


def parse(words: list[str], our_flags: Container[str] = ()) -> CommandLine:
    launcher, *rest = inner = programs.unwrapped(words)
    name, options, doubt = os.path.basename(launcher), [], None
    while rest and rest[0] != "--" and rest[0].startswith("-"):
        option, arity = _read_option(name, rest)
        _check_option(name, option, rest[0])
        following = rest[1] if rest[1:] else "--"
        if arity is None and not following.startswith("-"):
            doubt = Refusal(
                f"cannot tell whether {name}'s option {rest[0]} takes a value. If it does, write "
                f"{rest[0]}=VALUE. Put -- before your command: "
                f"rankguard {' '.join(words[: len(words) - len(rest) + 1])} ... -- COMMAND"
            )
            if rest[0] in our_flags:
                doubt = Refusal(f"{rest[0]} is a flag of rankguard's, so put it before {name}")
            if _may_be_program(following):
                raise doubt
            if is_srun(name) and rest[0].startswith("--"):
                rest[:2] = [f"{rest[0]}={following}"]  # if it is a switch after all, srun objects
            else:
                arity = 1
        taken = 1 + (arity or 0)
        options.append(Option(option, rest[:taken]))
        del rest[:taken]
    if rest[:1] == ["--"]:
        del rest[0]
    elif doubt:
        raise doubt
    if ":" in rest[:-1]:  # to all of them it parts two programs, even after a --
        raise _many_programs(name, ":")
    if not rest:
        raise Refusal(f"no command follows {name}'s options: rankguard {name} OPTIONS [--] COMMAND")
    return CommandLine(words[: -len(inner)], launcher, options, rest)


def _read_option(launcher: str, words: list[str]) -> tuple[str, int | None]:
    from rankguard_launcher.sites import launchoptions

    if is_srun(launcher):
        return launchoptions.of_srun(words[0])
    following = words[1] if words[1:] else "--"
    name, arity = launchoptions.of_mpirun(words[0], following)
    if arity is None and name in launchoptions.VARYING:
        arity = int(not following.startswith("-") and not _may_be_program(following))
    return name, arity


def _check_option(launcher: str, name: str, word: str) -> None:
    if name in _MANY_PROGRAMS:
        raise _many_programs(launcher, word)
    if name in _COPY_THE_PROGRAM:
        raise Refusal(
            f"with rankguard in front, {word} would copy rankguard and not your program. "
            f"Put the program where every host can read it, and drop {word}."
        )


def _many_programs(launcher: str, word: str) -> Refusal:
    return Refusal(
        f"rankguard in front of {launcher} runs one command, so it cannot take {word!r}. "
        f"Put rankguard inside instead, before each command."
    )


def _may_be_program(word: str) -> bool:
    """Launchers also look in the working folder, and a path may exist on other hosts only."""
    is_elsewhere = "/" in word and not os.path.exists(word)
    return bool(is_elsewhere or programs.find(word) or programs.find(f"./{word}"))
