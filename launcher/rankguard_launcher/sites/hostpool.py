"""The hosts that a launch line may use, and the same line on only some of them."""

import os
import re
from collections.abc import Mapping

from rankguard._wire import memfd
from rankguard_launcher.sites import gpu_binding, launchline, launchoptions, slurm
from rankguard_launcher.sites.launchline import CommandLine, Option

Plan = Mapping[str, int]  # hosts, each with its number of ranks
_FILES = ("f", "hostfile", "machinefile", "default-hostfile")
_LISTS = ("H", "host", "hosts", "hostlist", "machine", "machines", "machinelist")
_COUNTS = ("n", "np", "c")
_LOGS = ("outfile", "errfile", "outfile-pattern", "errfile-pattern", "output-filename")
_NAME = r"\s*(?:[^\s@#]+@)?([^\s:#]*)"  # at the start of a host's entry


def of(line: CommandLine) -> list[str]:
    """Empty where we could not tell the launcher which of them to use."""
    if launchline.is_srun(line.launcher):
        given = _srun_settings(line)
        if given.keys() & {"relative", "het-group", "pack-group", "jobid"}:
            return []
        unwanted = slurm.expand(given.get("exclude", ""))
        return [host for host in slurm.hosts() if host not in unwanted]
    if entries := _entries(line):
        return list(dict.fromkeys(filter(None, map(_host_of, entries))))
    return [] if line.value(*_FILES) else slurm.hosts()


def confined(
    line: CommandLine, plan: Plan, is_resized: bool, is_hydra: bool
) -> tuple[CommandLine, dict[str, str]]:
    """With the variables that it needs. A lost host's step lingers, so this one overlaps it."""
    names, size = ",".join(plan), str(sum(plan.values()))
    if launchline.is_srun(line.launcher):
        more = ["--overlap", f"--nodelist={names}", f"--nodes={len(plan)}", f"--ntasks={size}"]
        more += _fewer_gpus(line, len(plan)) if is_resized else []
        return _changed(line, (), *([word] for word in more)), {}
    variables = {"SLURM_OVERLAP": "1"} if slurm.job_id() else {}
    if is_resized and (line.value(*_COUNTS) or size == "1"):
        line = _changed(line, _COUNTS, ["-n", size])
    entries = [entry for entry in _entries(line) if _host_of(entry) in plan]
    if line.value(*_LISTS):
        return _changed(line, _LISTS, ["-host", ",".join(entries)]), variables
    if entries:
        os.write(file := memfd.create("rankguard-hosts"), os.fsencode("\n".join([*entries, ""])))
        return _changed(line, _FILES, ["-hostfile", f"/proc/{os.getpid()}/fd/{file}"]), variables
    if is_hydra:  # which would let srun choose
        listed = ",".join(f"{host}:{ranks}" for host, ranks in plan.items())
        return _changed(line, (), ["-host", listed]), variables
    return line, variables | slurm.as_if_allocated(list(plan))


def for_one_command(line: CommandLine, ranks: int) -> CommandLine:
    """Without the options that are meant for a world or its output. It has those ranks' GPUs."""
    if launchline.is_srun(line.launcher):
        words = "--quiet", "--mpi=none", *gpu_binding.for_all_gpus(os.environ, ranks)
        return line._replace(options=[Option("", [word]) for word in words])
    return _changed(line, _LOGS)


def keeping_logs(line: CommandLine, attempt: int) -> CommandLine:
    """So that a later attempt does not truncate the files of an earlier one."""
    if launchline.is_srun(line.launcher):
        return _changed(line, (), ["--open-mode=append"])
    logs = [option for option in line.options if option.name in _LOGS]
    return _changed(line, _LOGS, *([f"-{o.name}", f"{o.value}.attempt-{attempt}"] for o in logs))


def _srun_settings(line: CommandLine) -> dict[str, str]:
    return dict(launchoptions.srun_setting(option.words) for option in line.options)


def _fewer_gpus(line: CommandLine, hosts: int) -> list[str]:
    """A step inherits the job's --gpus, and Slurm refuses it if its hosts do not have so many."""
    of_job, on_node = os.environ.get("SLURM_GPUS", ""), os.environ.get("SLURM_GPUS_ON_NODE", "")
    kind, colon, asked = _srun_settings(line).get("gpus", of_job).rpartition(":")
    total = of_job.rpartition(":")[2]
    if total.isdecimal() and asked.isdecimal():
        most = int(total) * hosts // max(len(slurm.hosts()), 1)
    elif on_node.isdecimal() and asked.isdecimal():
        most = int(on_node) * hosts
    else:
        return []
    return [f"--gpus={kind}{colon}{min(int(asked), most)}"]


def _changed(line: CommandLine, dropped: tuple[str, ...], *added: list[str]) -> CommandLine:
    kept = [option for option in line.options if option.name not in dropped]
    return line._replace(options=kept + [Option(words[0].strip("-"), words) for words in added])


def _entries(line: CommandLine) -> list[str]:
    if listed := [option.value for option in line.options if option.name in _LISTS]:
        return ",".join(listed).split(",")
    try:
        # A pipe, as of <(...), can be read only once, and that is for the launcher to do.
        if os.path.isfile(path := line.value(*_FILES)):
            with open(path, "rb") as file:
                return os.fsdecode(file.read()).splitlines()
    except OSError:  # the launcher will say so
        pass
    return []


def _host_of(entry: str) -> str:
    return found[1] if (found := re.match(_NAME, entry)) else ""
