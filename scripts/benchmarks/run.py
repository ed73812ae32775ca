"""Runs rankguard and its peers turn by turn, and prints medians, spread and ratios."""

import argparse
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

HERE = Path(__file__).resolve().parent
VENVS = HERE.parent.parent / ".venvs"
PROGRAMS = str(HERE / "programs.py")
INIT = "from mpi4py import MPI"
EMPTY_TASK = "import rankguard; rankguard.connect().close()"

# What, our samples, the peer's, the peer's name, the unit, and the target for ours / peer's.
ROWS = [
    ("Empty MPI job, in front of mpiexec", "front", "init", "bare MPI_Init job", "ms", 1.6),
    ("Empty served job", "served", "init", "bare MPI_Init job", "ms", 1.9),
    ("Empty --each job", "each", "torchrun", "torchrun", "ms", 0.25),
    ("Rank killed, to exit (in front)", "kill front", "kill mpiexec", "mpiexec", "ms", 2.5),
    ("Rank killed, to exit (served)", "kill", "kill mpiexec", "mpiexec", "ms", 3),
    ("Rank killed, to exit (--each)", "kill each", "kill torchrun", "torchrun", "ms", 0.2),
    ("1 s of computing, --each", "compute seconds", "alone seconds", "no launcher", "ms", 1.01),
    ("One restart", "restart", "served", "a first start", "ms", None),
    ("1 GiB argument: more on a rank", "memory rank", None, None, "GiB", 1.2),
    ("1 GiB argument: more in the task", "memory task", None, None, "GiB", 0.1),
    ("Idle, per rank", "footprint idle", None, None, "% of a core", 0.1),
    ("Supervision per rank (PSS)", "footprint pss", None, None, "MiB", 25),
    ("The same after 100,000 batches", "footprint pss after", None, None, "MiB", 25),
    ("The same for -n 32 --each sleep", "sleepers", None, None, "MiB", 3),
    ("The same under mpiexec -n 32", "launched sleepers", None, None, "MiB", 4.5),
    ("PyTorch's store, once for a job with --each", "store", None, None, "MiB", None),
    ("heartbeat()", "hot heartbeat", None, None, "us", 2),
    ("should_stop(step)", "hot should_stop", None, None, "us", 2),
    ("status, 1,000 records", "status", None, None, "ms", 500),
    ("report, 1,000 records", "report", None, None, "ms", 500),
]


class Bench:
    def __init__(self, build, folder):
        self.samples = defaultdict(list)
        self.folder = folder
        self.python = str(VENVS / build / "bin/python")
        self.env = os.environ | {"XDG_STATE_HOME": str(folder), "PYTHONPATH": str(HERE)}
        self.env["PATH"] = f"{VENVS / build / 'bin'}:{self.env['PATH']}"
        self.mpiexec = ["mpiexec"]
        if build == "openmpi":
            self.mpiexec += ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        self.torchrun = [str(VENVS / "mpich/bin/torchrun"), "--standalone", "--nproc-per-node=4"]

    def start(self, *argv):
        streams = {
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
        }
        return subprocess.Popen(argv, env=self.env, cwd=self.folder, text=True, **streams)

    def time(self, name, *argv):
        start = time.perf_counter()
        process = self.start(*argv)
        output, errors = process.communicate()
        if process.returncode:
            sys.exit(f"{name} failed:\n{errors}")
        self.samples[name].append(time.perf_counter() - start)
        return output

    def read(self, name, *argv):
        for key, value in json.loads(self.time(name, *argv)).items():
            key, value = ("period", 1 / value) if key == "rate" else (key, value)
            self.samples[f"{name} {key}"].append(value)

    def kill(self, name, *argv):
        process = self.start(*argv)
        while len(files := sorted(self.folder.glob("pid.*"))) < 4:
            if process.poll() is not None:
                sys.exit(f"{name} failed:\n{process.stderr.read()}")
            time.sleep(0.05)
        time.sleep(0.3)
        pids = [int(file.suffix[1:]) for file in files]
        maps = Path(f"/proc/{pids[0]}/maps").read_text().split()
        start = time.perf_counter()
        os.kill(pids[2], signal.SIGKILL)
        process.communicate()
        self.samples[name].append(time.perf_counter() - start)
        for file in (*files, *(Path(word) for word in maps if word.startswith("/dev/shm/"))):
            file.unlink(missing_ok=True)  # the peers leave their shared memory

    def weigh(self, name, *argv):
        """The memory of our processes, for each of 32 ranks that sleep."""
        process = self.start("rankguard", "--each", *argv, "-n", "32", "sleep", "999")
        front, names = psutil.Process(process.pid), []
        while names.count("sleep") < 32:
            time.sleep(1)
            names = [each.name() for each in front.children(recursive=True)]
        everyone = [front, *front.children(recursive=True)]
        ours = [p for p in everyone if p.name().startswith(("rankguard", "python", "sh"))]
        self.samples[name].append(sum(p.memory_full_info().pss for p in ours) / 2**20 / 32)
        process.terminate()
        process.communicate()

    def weigh_store(self):
        """The process that keeps PyTorch's store, beside two ranks."""
        job = "import torch.distributed as d, time\nd.init_process_group(), print(), time.sleep(99)"
        process = self.start("rankguard", "-n", "2", VENVS / "mpich/bin/python", "-uc", job)
        process.stdout.readline()
        everyone = psutil.Process(process.pid).children(recursive=True)
        (store,) = [p for p in everyone if "_rankguard_torch" in " ".join(p.cmdline())]
        self.samples["store"].append(store.memory_full_info().pss / 2**20)
        process.terminate()
        process.communicate()

    def round(self):
        python, mpiexec, ours = self.python, [*self.mpiexec, "-n", "4"], ["rankguard", "-n", "4"]
        self.time("served", *ours, "--serve", python, "-c", EMPTY_TASK)
        self.time("init", *mpiexec, python, "-c", INIT)
        self.time("front", "rankguard", *mpiexec, python, "-c", INIT)
        self.time("each", *ours, "--each", python, "-c", "")
        self.time("torchrun", *self.torchrun, "--no-python", python, "-c", "")
        self.kill("kill", *ours, "--serve", python, PROGRAMS, "served_victim")
        self.kill("kill mpiexec", *mpiexec, python, PROGRAMS, "mpi_victim")
        self.kill("kill front", "rankguard", *mpiexec, python, PROGRAMS, "mpi_victim")
        self.kill("kill each", *ours, "--each", python, PROGRAMS, "plain_victim")
        self.kill("kill torchrun", *self.torchrun, PROGRAMS, "plain_victim")
        second = f"{EMPTY_TASK}; import os; exit(os.environ['RANKGUARD_ATTEMPT'] == '1')"
        self.time("restart", *ours, "--serve", "--max-restarts=1", python, "-c", second)
        self.samples["restart"][-1] -= self.samples["served"][-1]
        pin = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]  # so that we compete with it
        self.read("compute", *pin, "rankguard", "-n", "1", "--each", python, PROGRAMS, "compute")
        self.read("alone", *pin, python, PROGRAMS, "compute")

    def once(self):
        ours = ["rankguard", "-n", "4", "--serve", self.python, PROGRAMS]
        self.read("memory", *ours, "memory")
        self.read("footprint", *ours, "footprint")
        self.weigh("sleepers")
        self.weigh_store()
        self.weigh("launched sleepers", *self.mpiexec)
        self.read("hot", "rankguard", "--each", self.python, PROGRAMS, "hot_calls")
        record = max((self.folder / "rankguard/jobs").glob("*.json"))
        for number in range(1000):
            shutil.copy(record, record.with_stem(f"2020-{number}"))
        for command in ("status", "report") * 5:
            self.time(command, "rankguard", command)

    def rows(self):
        for what, ours, theirs, peer, unit, target in ROWS:
            row = {"what": what, "unit": unit, "target": target, "peer": peer}
            for side, name in {"ours": ours, "theirs": theirs}.items():
                values = [value * (1000 if unit == "ms" else 1) for value in self.samples[name]]
                spread = values and (statistics.median(values), min(values), max(values))
                row[side] = dict(zip(("median", "min", "max"), spread, strict=False))
            row["figure"] = row["ours"]["median"] / row["theirs"].get("median", 1)
            yield row


def spell(side, unit):
    median, low, high = (f"{float(f'{value:.4g}'):g}" for value in side.values())
    return f"{median} {unit}" + (f" ({low}-{high})" if low != high else "")


def table(rows):
    yield "| What | rankguard | Peer | Ratio | Target |\n|---|---|---|---|---|"
    for row in rows:
        peer = f"{row['peer']}: {spell(row['theirs'], row['unit'])}" if row["peer"] else ""
        ratio = f"{row['figure']:.3g}" if peer else ""
        target = (
            row["target"]
            and f"{row['target']}, {'met' if row['figure'] <= row['target'] else '**missed**'}"
        )
        ours = spell(row["ours"], row["unit"])
        yield f"| {row['what']} | {ours} | {peer} | {ratio} | {target or ''} |"


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for shift, (build, rows) in zip((-0.2, 0.2), results.items(), strict=False):
        rows = [row for row in rows if row["peer"] and row["target"]]
        axes.barh(
            [n + shift for n in range(len(rows))], [r["figure"] for r in rows], 0.4, label=build
        )
    targets = [r["target"] for r in rows]
    axes.scatter(targets, range(len(rows)), s=400, c="black", marker="|", label="target")
    axes.set_yticks(range(len(rows)), [f"{r['what']} / {r['peer']}" for r in rows])
    axes.set(xscale="log", xlabel="rankguard's time / the peer's (less is better)")
    axes.invert_yaxis()
    axes.legend(markerscale=0.5)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", action="append", choices=["mpich", "openmpi"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--plot", type=Path, metavar="PNG")
    options = parser.parse_args()
    results = {}
    for build in options.build or ["mpich", "openmpi"]:
        with tempfile.TemporaryDirectory() as folder:
            bench = Bench(build, Path(folder))
            for _ in range(options.rounds):
                bench.round()
            bench.once()
        results[build] = list(bench.rows())
        print(f"\n### {build}\n", *table(results[build]), sep="\n", flush=True)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
