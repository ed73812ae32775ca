"""Slurm, as a scheduler: which job this is, how long it has left, and whether it should run again.

SLURM_JOB_ID does not always name this job alone. An array's last task has the whole array's id, and
a heterogeneous job's id lists every component. Nor can SLURM_ARRAY_* be trusted, since a job that
an array's task submits inherits them. So we act only on the line of squeue that has our own id.
"""

import contextlib
import math
import os
import re
import signal
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from rankguard_launcher.system import background, procfs, short_command
from rankguard_launcher.system.runtime import Runtime

NAME = "Slurm"
_TIMEOUT, _BRIEFLY, _FILE_WAIT = 30.0, 2.0, 0.5
_COLUMNS = ("JobID", "JobArrayID", "BatchFlag", "State", "Reason", "PreemptTime", "TimeLeft")


class _Line(NamedTuple):
    id: str
    name: str  # 12, an array's task 12_3, or a heterogeneous job's component 12+1
    is_batch: str
    state: str
    reason: str
    preempted_at: str
    time_left: str


async def proctrack(runtime: Runtime) -> str:
    """How Slurm finds the processes that it kills when a task has exited. Empty if unknown."""

    def read() -> str:
        with open(os.environ.get("SLURM_CONF", "/etc/slurm/slurm.conf"), errors="replace") as file:
            return file.read()

    if re.search(r"(?m)^\d+:(freezer)?:.*/step_\d", procfs.read(runtime.children.pid, "cgroup")):
        return "cgroup"
    with contextlib.suppress(OSError):
        settings = await background.call(runtime.loop, read, _FILE_WAIT)
        if found := re.search(r"(?im)^\s*ProctrackType\s*=\s*proctrack/(\w+)", settings):
            return found[1]
    return ""


def job_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def batch_node() -> str:
    """This node, if we run in a batch script and in none of its steps."""
    is_script = job_id() and "SLURM_STEP_ID" not in os.environ
    return os.environ.get("SLURMD_NODENAME", "") if is_script else ""


def step_id() -> str:
    return os.environ.get("SLURM_STEP_ID", "")


def requeues() -> int:
    count = os.environ.get("SLURM_RESTART_COUNT", "")
    return int(count) if count.isdecimal() else 0


def nodes_in_step() -> int:
    count = os.environ.get("SLURM_STEP_NUM_NODES", "")
    return int(count) if count.isdecimal() else 1


def array_task() -> str | None:
    """As ARRAY_TASK. It may be the name of the task that submitted this job."""
    array, task = (os.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK"))
    return f"{array}_{task}" if array and task else None


def hosts() -> list[str]:
    """Of this job's allocation."""
    return expand(os.environ.get("SLURM_JOB_NODELIST", "")) if job_id() else []


def expand(names: str) -> list[str]:
    """As in gpu[01-03,07],login."""
    found = []
    for name in re.findall(r"(?:\[[0-9,-]*\]|[^,])+", names):
        if not (parts := re.fullmatch(r"(.*?)\[([0-9,-]*)\](.*)", name)):
            found.append(name)
            continue
        for first, last in re.findall(r"([0-9]+)(?:-([0-9]+))?", parts[2]):
            for number in range(int(first), int(last or first) + 1):
                found += expand(f"{parts[1]}{number:0{len(first)}}{parts[3]}")
    return found


def as_if_allocated(some: list[str]) -> dict[str, str]:
    """The variables from which Open MPI learns its hosts, as they would be with only these."""
    variables = dict.fromkeys(("SLURM_NODELIST", "SLURM_JOB_NODELIST"), ",".join(some))
    for name in ("SLURM_TASKS_PER_NODE", "SLURM_JOB_CPUS_PER_NODE"):
        runs = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", os.environ.get(name, ""))
        counts = [count for count, times in runs for _ in range(int(times or 1))]
        by_host = dict(zip(hosts(), counts, strict=False))
        variables[name] = ",".join(by_host.get(host, "1") for host in some)
    return variables


async def time_left(runtime: Runtime, job: str) -> float | str:
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    if end.isdigit() and job == job_id():
        return int(end) - time.time()
    if isinstance(line := await _look_up(runtime, job), str):
        return line
    if clock := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", line.time_left):
        worth = zip(clock.groups(), (86400, 3600, 60, 1), strict=True)
        return sum(int(count or 0) * seconds for count, seconds in worth)
    return math.inf if line.time_left == "UNLIMITED" else line.time_left


async def why_signalled(runtime: Runtime, job: str) -> str:
    """Empty if Slurm does not say at once, since its KILL is on its way."""
    line = await _look_up(runtime, job, _BRIEFLY) if job else ""
    if isinstance(line, str):
        return ""
    if line.reason == "TimeLimit":
        return "the job had reached Slurm's time limit"
    if line.preempted_at[:1].isdigit():
        return "Slurm pre-empted the job"
    return "Slurm sent it, as for scancel"


async def own_name(runtime: Runtime) -> str:
    """For a command that must touch no other task of this job's array. Empty if it is unknown."""
    line = await _look_up(runtime, job_id() or "")
    return "" if isinstance(line, str) else line.name.partition("+")[0]


async def ask(runtime: Runtime, *argv: str) -> str | None:
    """What one of Slurm's commands prints. None if it fails."""
    status, output = await short_command.run(runtime, argv, _environ(), _TIMEOUT, 1000)
    return output if status == 0 else None


async def requeue(
    runtime: Runtime,
    most: int,
    left_early: bool,
    await_others: Callable[[], Awaitable[bool]],
    bad_hosts: list[str],
) -> None:
    """A job that left early, lost its nodes or was ended by Slurm, but not one that was cancelled.

    That ends every step of the job, so `await_others` comes first. It says if it waited.
    """
    job, done = job_id() or "", requeues()
    if done >= most:
        runtime.say(f"not requeued: that has been done {done} times (--requeue {most})")
        return
    name = await _name_if_due(runtime, job, left_early)
    if name and left_early and await await_others():
        name = await _name_if_due(runtime, job, left_early)  # it may have been cancelled meanwhile
    if name:
        runtime.say(f"requeueing Slurm job {name}: {done + 1} of {most}")
        await runtime.stderr.finish(0.5)
        answer = await short_command.run(
            runtime, ["scontrol", "requeue", name], _environ(), _TIMEOUT
        )
        if answer[0] != 0:
            runtime.say(f"cannot requeue Slurm job {name}: {_why(answer)}")
        elif bad_hosts:
            await _exclude(runtime, name, bad_hosts)


async def _exclude(runtime: Runtime, name: str, bad_hosts: list[str]) -> None:
    """Slurm allows this only now that the job is pending, and its TERM may hit our commands."""

    async def run(*argv: str) -> short_command.Answer:
        for _ in range(10):
            answer = await short_command.run(runtime, argv, _environ(), _TIMEOUT)
            if "try again" in answer[1]:  # Slurm is still entering the requeue in its accounts
                await runtime.loop.sleep(1)
            elif answer[0] != -signal.SIGTERM:
                break
        return answer

    answer = await run("squeue", "-h", "-t", "all", "-j", name, "-o", "%x")
    if answer[0] == 0:
        everyone = ",".join([*answer[1].split()[:1], *bad_hosts])
        answer = await run("scontrol", "update", f"JobId={name}", f"ExcNodeList={everyone}")
    hosts = ", ".join(bad_hosts)
    if answer[0] == 0:
        runtime.say(f"Slurm job {name} will not run on {hosts} again")
    else:
        runtime.say(f"cannot keep Slurm job {name} off {hosts}: {_why(answer)}")


async def _name_if_due(runtime: Runtime, job: str, left_early: bool) -> str | None:
    line = await _look_up(runtime, job)
    if isinstance(line, str):
        runtime.say(f"cannot requeue Slurm job {job}, which needs squeue and scontrol: {line}")
        return None
    unfinished = left_early or line.preempted_at[:1].isdigit()
    if not (line.reason == "TimeLimit" or (line.state == "RUNNING" and unfinished)):
        return None
    if line.is_batch == "0":
        runtime.say("cannot requeue: this is not a Slurm batch job")
        return None
    return line.name.partition("+")[0]  # a heterogeneous job is requeued whole or not at all


async def _look_up(runtime: Runtime, job: str, timeout: float = _TIMEOUT) -> _Line | str:
    """The job's own line, or why there is none."""
    task = array_task()
    name = task if task and task.startswith(f"{job}_") else job
    columns = ",".join(f"{column}:40|" for column in _COLUMNS)
    argv = ["squeue", "-h", "-t", "all", "-j", name, "-O", columns]
    answer = await short_command.run(runtime, argv, _environ(), timeout)
    for text in answer[1].split("\n"):
        cells = [cell.strip() for cell in text.split("|")[:-1]]
        if len(cells) == len(_COLUMNS) and cells[0] == job:
            return _Line(*cells)
    return _why(answer) if answer[0] != 0 else "squeue does not list it"


def _environ() -> dict[str, str]:
    """Without the user's own filters and formats, which could hide the job or garble its line."""
    tastes = ("SQUEUE_", "SINFO_", "SCANCEL_", "SLURM_TIME_FORMAT")
    return {name: value for name, value in os.environ.items() if not name.startswith(tastes)}


def _why(answer: short_command.Answer) -> str:
    status, output = answer
    return "Slurm did not answer" if status is None else output.rpartition("\n")[2]
