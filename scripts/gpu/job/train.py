"""One rank. Usage: train.py nccl|gloo WORKLOAD EVENT. EVENT is a fault, term, slow or none."""

import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from gpu.job import plan
from gpu.job.faults import FAULTS
from gpu.job.workloads import WORKLOADS, Training, make_batch

RANK = int(os.environ["RANK"])
ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1
_LONGEST_PAUSE = 300  # so that the ranks end even if the check has been killed
_SLOW_SAVE = 2
signals = []


def main(backend, workload, event):
    device = choose_gpu() if backend == "nccl" else torch.device("cpu")
    # The first step loads libraries. Between two collectives, that could pass for a stall.
    Training(device).step(make_batch(0, RANK))
    dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    group = None
    if event == "timeout":  # not on the default group, where it would also limit the start-up
        group = dist.new_group(timeout=timedelta(seconds=plan.COLLECTIVE_TIMEOUT))
    if event == "term":
        signal.signal(signal.SIGTERM, lambda signum, _: signals.append(signum))
    training = WORKLOADS[workload](device, group)
    if event == "slow":
        keep_stepping(training)
    train(training, FAULTS.get(event) if (RANK, ATTEMPT) == (plan.FAULTY_RANK, 1) else None)
    training.close()
    dist.destroy_process_group()


def choose_gpu():
    count = torch.cuda.device_count()
    if count < plan.RANKS:
        # NCCL refuses two ranks of one host on one GPU. This makes each a host of its own.
        os.environ["NCCL_HOSTID"] = f"gpu-check-rank-{RANK}"
    torch.cuda.set_device(RANK % count)
    return torch.device("cuda", RANK % count)


def keep_stepping(training):
    """One rank is slow, until the check has seen enough and sends TERM."""
    while True:
        time.sleep(0.08 if RANK == plan.FAULTY_RANK else 0.05)
        training.step(make_batch(0, RANK))


def train(training, fault):
    resumed_at, losses = load(training), []
    for step in range(resumed_at + 1, plan.STEPS + 1):
        if fault and step == plan.FAULT_STEP:
            plan.write_note("fault", at=time.monotonic())
            fault(training.device)
        losses.append(training.step(make_batch(step, RANK)))
        sys.stdout.write(f"rank {RANK} step {step} loss {losses[-1]!r}\n")  # one write, one line
        if len(losses) == plan.PAUSE_AFTER:
            training.pause(wait_for_check)
        if signals:
            time.sleep(_SLOW_SAVE)
            dist.barrier()  # a save needs every rank, and a group that still works
            save(training, step)
            return
        if step % plan.SAVE_EVERY == 0 and isinstance(training, WORKLOADS["ddp"]):
            save(training, step)
    weights = training.digest()
    plan.write_note(f"result.{RANK}", resumed_at=resumed_at, losses=losses, weights=weights)


def wait_for_check():
    hook = sys.modules.get("_rankguard_watch")
    plan.write_note(f"paused.{ATTEMPT}.{RANK}", pid=os.getpid(), hook=hook and hook.__loader__.path)
    deadline = time.monotonic() + _LONGEST_PAUSE
    while not (signals or os.path.exists(f"go.{ATTEMPT}")):
        if time.monotonic() > deadline:
            sys.exit("gpu-check never let this rank go on")
        time.sleep(0.02)


def save(training, step):
    if RANK == 0:
        state = step, training.model.state_dict(), training.optimizer.state_dict()
        torch.save(state, f"{plan.CHECKPOINT}.new")
        os.replace(f"{plan.CHECKPOINT}.new", plan.CHECKPOINT)


def load(training):
    """Returns the number of steps that are done."""
    if not os.path.exists(plan.CHECKPOINT):
        return 0
    step, model, optimizer = torch.load(plan.CHECKPOINT, map_location=training.device)
    training.model.load_state_dict(model)
    training.optimizer.load_state_dict(optimizer)
    return step


if __name__ == "__main__":
    main(*sys.argv[1:])
