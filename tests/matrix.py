"""Measures exit codes and speed under Slurm, in batch scripts on the three-node lab. Needs root.

.venvs/mpich/bin/python tests/matrix.py codes [RUNS]
.venvs/mpich/bin/python tests/matrix.py speed [RUNS]
"""

import contextlib
import itertools
import statistics
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from harness import BUILDS, Sandbox, mpirun, until
from lab import PMI, Lab

FORMS = ("rankguard srun", "srun rankguard", "rankguard mpirun", "mpirun rankguard", "rankguard -n")
FLAGS = "--shutdown-grace 0.5 --term-grace 1"
FAULTS = {
    "Task fails": "world.run(me), sys.exit(3)",
    "Rank raises": "world.run(lambda: 1 / 0 if me() == 2 else barrier())",
    "Rank killed": "world.run(lambda: os.kill(os.getpid(), 9) if me() == 2 else barrier())",
    "All hang": "world.submit(hang)",
    "TERM": "world.run(lambda: me() == 2 and os.kill(os.getppid(), 15)), hang()",
    "Node lost": "world.run(me), mark('up'), world.run(hang)",
}
VICTIM = """
    def work():
        barrier(), time.sleep(0.3)
        if int(os.environ["SLURM_PROCID"]) == 2:
            print(time.time(), flush=True), os.kill(os.getpid(), 9)
        hang()
    work() if sys.argv[1:] else rankguard.connect().run(work)
    """


@contextlib.contextmanager
def batch_job(build, source, script, lines, conf=""):
    """Fills the list that it yields with the first `lines` lines that the script adds to `seen`."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        box = stack.enter_context(contextlib.closing(Sandbox(folder, build)))
        lab, seen, file = stack.enter_context(Lab(conf=conf)), [], box.dir / "seen"
        box.write(source), file.touch()
        lab.submit(box, script, "-N3", "-n3", "--no-kill")
        yield box, lab, seen
        with contextlib.suppress(AssertionError):  # the table then says so
            until(lambda: file.read_text().count("\n") >= lines, patience=30 + 30 * lines)
        seen += [*file.read_text().splitlines(), *["hangs"] * lines][:lines]


def launch_line(form, build, flags):
    words = {
        "rankguard": f"rankguard {flags}",
        "srun": f"srun {PMI[build]} --wait=3",
        "mpirun": " ".join([*mpirun(build), "-n 3"]),
        "-n": "-n 3",
    }
    return " ".join(words[word] for word in form.split()) + " python task.py"


def measure(form, build, fault, runs):
    source, lose = f"world = rankguard.connect(); {FAULTS[fault]}", fault == "Node lost"
    line = launch_line(form, build, FLAGS + " --peer-timeout 3" * lose)
    script = f"for _ in $(seq {runs}); do {line}; echo $? >>seen; done"
    # mpirun waits for a lost node until Slurm gives up on it, which takes 300 s by default.
    conf = "SlurmdTimeout=10" * (lose and form == "mpirun rankguard")
    with batch_job(build, source, script, runs, conf) as (box, lab, seen):
        if lose:
            box.marked("up"), lab.do("partition", "node3")
    print(form, build, fault, *seen, sep=" | ", file=sys.stderr, flush=True)
    return seen


def codes(runs=20):
    def cell(form, build, fault):
        if fault != "Node lost":
            return [busy.submit(measure, form, build, fault, runs)]
        labs = range(0 if form == "rankguard -n" else runs)  # each run spoils its cluster
        return [waiting.submit(measure, form, build, fault, 1) for _ in labs]

    def spelled(parts):
        counts = Counter(code for part in parts for code in part.result()).most_common()
        return ", ".join(code if n == runs else f"{code} ({n})" for code, n in counts)

    rows = list(itertools.product(FORMS, BUILDS))
    with ThreadPoolExecutor(4) as busy, ThreadPoolExecutor(5) as waiting:
        cells = [[cell(*row, fault) for fault in FAULTS] for row in rows]
    print("| Form | MPI |", " | ".join(FAULTS), "|\n" + "|---" * (2 + len(FAULTS)) + "|")
    for (form, build), results in zip(rows, cells, strict=True):
        print(f"| `{form}` | {build} |", " | ".join(map(spelled, results)), "|")


def speed(runs=9):
    """Seconds, with the forms taking turns. Plain srun gets -K, or under PMI-2 it never ends."""
    print("| MPI | Form | Empty job | Rank killed, to exit |\n|---|---|---|---|")
    for build in BUILDS:
        srun, script = f"srun {PMI[build]}", ""
        empty = "python -c 'import rankguard; rankguard.connect()'"
        bare = "python -c 'from mpi4py import MPI'"
        forms = {
            "srun -K": (f"{srun} -K {bare}", f"{srun} -K python task.py bare"),
            "srun rankguard": (f"{srun} rankguard {empty}", f"{srun} rankguard python task.py"),
            "rankguard srun": (f"rankguard {srun} {empty}", f"rankguard {srun} python task.py"),
        }
        for start, kill in forms.values():
            script += f"a=$EPOCHREALTIME; {start}; b=$EPOCHREALTIME; c=$({kill})\n"
            script += "echo $a $b $c $EPOCHREALTIME >>seen\n"
        loop = f"for _ in $(seq {runs}); do\n{script}done"
        with batch_job(build, VICTIM, loop, runs * len(forms)) as (_, _, seen):
            pass
        for number, form in enumerate(forms):
            times = [list(map(float, line.split())) for line in seen[number :: len(forms)]]
            medians = [statistics.median(row[at + 1] - row[at] for row in times) for at in (0, 2)]
            print(f"| {build} | `{form}` | {medians[0]:.2f} s | {medians[1]:.2f} s |", flush=True)


if __name__ == "__main__":
    {"codes": codes, "speed": speed}[sys.argv[1]](*map(int, sys.argv[2:]))
