"""What the deputy does for a Slurm job whose hub, on the batch host, is lost.

With --no-kill, Slurm keeps a job RUNNING on idle nodes though its batch host is down. A silence
does not show who is cut off, so nothing is done until Slurm says that the batch host is down.
"""

import itertools
import os
import re
from functools import partial

from rankguard_launcher.sites import slurm
from rankguard_launcher.system import background, short_command
from rankguard_launcher.system.runtime import Runtime

_LOOK_EVERY, _FILE_WAIT, _SLACK = 5.0, 5.0, 60.0
_LOOKS_FOR_A_STEP = 6
_OUR_STEP = "rankguard-check"
_USUAL_TIMEOUT = 300  # Slurm's own default for SlurmdTimeout


async def settle(runtime: Runtime, node: str, most_requeues: int, summary: bytes) -> None:
    if await _runs_a_step(runtime, node) or not await _is_down(runtime, node):
        return
    if not (job := await slurm.own_name(runtime)):
        return
    # Our own standard error leads to srun, which was on that host.
    details = await slurm.ask(runtime, "scontrol", "show", "job", job) or ""
    log = re.search(r"(?m)^ *StdErr=(.+)", details)

    async def tell(words: bytes) -> None:
        if log:
            await background.attempt(runtime.loop, partial(_append, log[1], words), _FILE_WAIT)

    await tell(summary + f"rankguard: Slurm says that the batch host {node} is down\n".encode())
    if slurm.requeues() < most_requeues:
        await tell(f"rankguard: requeueing Slurm job {job}\n".encode())
        await slurm.requeue(runtime, most_requeues, True, _has_no_neighbours, [])
        if not await _is_running(runtime, job):
            return
    if others := await _other_steps(runtime, job):
        await tell(f"rankguard: the allocation stays, for its step {others[0]}\n".encode())
    else:
        await tell(b"rankguard: releasing the allocation\n")
        await slurm.ask(runtime, "scancel", job)


async def _runs_a_step(runtime: Runtime, node: str) -> bool:
    """Then only the hub has died, and the batch script waits for our own step to end."""
    if node == os.environ.get("SLURMD_NODENAME"):
        return True
    environ = {n: v for n, v in os.environ.items() if n == "SLURM_CONF" or "SLURM" not in n}
    options = "--overlap", "--mpi=none", "--nodes=1", "--ntasks=1", f"--job-name={_OUR_STEP}"
    argv = ["srun", f"--jobid={slurm.job_id()}", f"--nodelist={node}", *options, "true"]
    return (await short_command.run(runtime, argv, environ, _LOOK_EVERY))[0] == 0


async def _is_down(runtime: Runtime, node: str) -> bool:
    """False if Slurm cannot be reached, or has had its time to notice and still hears the node."""
    if not (settings := await slurm.ask(runtime, "scontrol", "show", "config")):
        return False
    timeout = re.search(r"SlurmdTimeout *= *(\d+)", settings)
    until = runtime.loop.now + 2 * (int(timeout[1]) if timeout else _USUAL_TIMEOUT) + _SLACK
    for look in itertools.count(1):
        details = await slurm.ask(runtime, "scontrol", "show", "job", slurm.job_id() or "") or ""
        if "JobState=RUNNING" not in details or runtime.ending() or runtime.loop.now > until:
            break
        # Slurm takes a node that is down, or has rebooted, out of the job.
        if node not in slurm.expand(",".join(re.findall(r"(?m)^ *NodeList=(\S+)", details))):
            return True
        if look % _LOOKS_FOR_A_STEP == 0 and await _runs_a_step(runtime, node):
            break  # it was this node that was cut off
        await runtime.loop.sleep(_LOOK_EVERY)
    return False


async def _is_running(runtime: Runtime, job: str) -> bool:
    return "JobState=RUNNING" in (await slurm.ask(runtime, "scontrol", "show", "job", job) or "")


async def _other_steps(runtime: Runtime, job: str) -> list[str]:
    """A step that has a lost node lingers, as ours of earlier attempts may."""
    listing = await slurm.ask(runtime, "squeue", "-h", "-s", "-j", job, "-o", "%i %j")
    steps = [line.split(None, 1) for line in (listing or "?.? ?").splitlines()]
    own_name = next((name for id, name in steps if id.endswith(f".{slurm.step_id()}")), "")
    ours = own_name, _OUR_STEP
    return [id for id, name in steps if name not in ours and not id.endswith(("batch", "extern"))]


async def _has_no_neighbours() -> bool:
    return False


def _append(path: str, words: bytes) -> None:
    with open(path, "ab") as log:
        log.write(words)
