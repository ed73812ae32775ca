"""A week's faults in half an hour: how much of its speed a Hugging Face training keeps."""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from typing import NamedTuple

from jobs import HERE

sys.path.append(str(HERE.parent.parent / "tests"))

from harness import Sandbox
from lab import Lab
from training import FAULTS, RANKGUARD, Training

PAUSE, BETWEEN_SAVES = 0.48, 40  # a step takes half a second, and a save comes every 20 s
OURS = f"{RANKGUARD} --warm --stall-timeout 30s"
# Its restarts fail without this variable.
TORCHRUN = (
    "env TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --max-restarts 100 --rdzv-backend c10d"
)


class Result(NamedTuple):
    speed: float  # in steps a second
    weights: str  # empty if it did not finish
    lost: dict  # for each kind of fault, the seconds that each cost, or None if it needed help
    phases: dict  # for each kind, of rankguard's recoveries


def train(launcher, options, first_fault, cutoff):
    """Faults come from `first_fault` seconds after the first step. It is stopped at `cutoff`."""
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Sandbox(folder)) as box,
        Lab(nodes=4) as lab,
    ):
        job = Training(box, lab, launcher, [options.steps, PAUSE, BETWEEN_SAVES]).begin()
        began, struck = job.steps(0)[0].at, []

        def wait_until(second):
            while not box.has("weights") and time.time() < began + min(second, cutoff):
                time.sleep(0.2)
            return not box.has("weights") and second < cutoff

        times = itertools.count(first_fault, options.every)
        for fault, second in zip(itertools.cycle(FAULTS), times):
            if not wait_until(second) or job.steps(0)[-1].number > options.steps - BETWEEN_SAVES:
                break
            at = job.strike(fault)
            wait_until(second + options.every / 2), job.bring_host_back()
            is_on = wait_until(second + options.every * 0.8)
            if is_on or job.step_after(at):
                struck.append((fault, at, job.step_after(at)))
                print(f"{launcher}: {struck[-1]}", file=sys.stderr)
            if is_on and not job.step_after(at):
                print(*(one.err[-1500:] for one in job.jobs.values()), file=sys.stderr)
                job.repair()
        wait_until(cutoff)
        if launcher == OURS and box.has("weights") and any(job.codes()):
            raise SystemExit("".join(one.err[-3000:] for one in job.jobs.values()))
        return _result(job, struck, launcher == OURS)


def _result(job, struck, is_ours):
    steps, lost, phases = job.steps(0), defaultdict(list), defaultdict(list)
    for fault, at, step in struck:
        lost[fault].append(step and step.at - at)
        if step and is_ours:
            first = next(each.at for each in steps if each[1:3] == step[1:3] and each.at > at)
            ends = (_seconds(attempt["finished_at"]) for attempt in job.record()["attempts"])
            starts = (_seconds(attempt["started_at"]) for attempt in job.record()["attempts"])
            start = max(moment for moment in starts if moment < first)
            moments = at, max(at, *(end for end in ends if end <= start)), start, first, step.at
            phases[fault].append([b - a for a, b in itertools.pairwise(moments)])
    seconds = (steps[-1].at if job.box.has("weights") else time.time()) - steps[0].at
    return Result(max(steps).number / seconds, job.box.read("weights"), lost, phases)


def _seconds(stamp):
    return datetime.fromisoformat(stamp.replace("Z", "+00:00")).timestamp() if stamp else 0


def tables(calm, results, options):
    def cell(losses):
        return ", ".join("needed help" if s is None else f"{s:.0f} s" for s in losses)

    def row(name, cells):
        return f"| {name} | {' | '.join(cells)} |"

    yield row("Time lost to", results) + "\n" + "|---" * (len(results) + 1) + "|"
    for fault in FAULTS:
        yield row(fault.capitalize(), (cell(each.lost[fault]) for each in results.values()))
    yield row("Share of the speed", (f"{r.speed / calm.speed:.1%}" for r in results.values()))
    verdicts = {"": "it did not finish", calm.weights: "equal"}
    yield row("Final weights", (verdicts.get(r.weights, "different") for r in results.values()))
    yield f"\nThe undisturbed run made {options.steps} steps, {calm.speed:.3f} a second.\n"
    phases = "The attempt ends", "The next starts", "Its first step", "Lost steps are redone"
    yield row("rankguard's recovery", phases) + "\n" + "|---" * 5 + "|"
    for fault, rows in results["rankguard"].phases.items():
        means = map(statistics.mean, zip(*rows, strict=True))
        yield row(fault.capitalize(), (f"{seconds:.1f} s" for seconds in means))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000, help="of half a second each")
    parser.add_argument("--every", type=int, default=180, help="seconds between two faults")
    parser.add_argument("--ft-launcher", metavar="PATH", help="run that beside them too")
    options = parser.parse_args()
    peers = {"torchrun": TORCHRUN}
    if options.ft_launcher:
        peers["ft_launcher"] = TORCHRUN.replace("torchrun", options.ft_launcher)
    usual, never = options.steps * 0.5, float("inf")
    with ThreadPoolExecutor(4) as pool:
        # All run at once, and each one's faults fall between the others'.
        runs = {"rankguard": pool.submit(train, OURS, options, options.every / 2, 2 * usual)}
        for number, (name, line) in enumerate(peers.items()):
            first = options.every * (1 + number / 4)
            runs[name] = pool.submit(train, line, options, first, 1.2 * usual)
        calm = train(OURS, options, never, 2 * usual)
        results = {name: run.result() for name, run in runs.items()}
    print(*tables(calm, results, options), sep="\n")


if __name__ == "__main__":
    main()
