"""The soak's jobs that use no MPI, and so restart in place, warm, or on a spare node.

Their ranks are nearly always in the middle of a save.
"""

import contextlib
import shlex
import signal
import tempfile
import time

import psutil

from harness import BUILDS, Sandbox, until
from lab import Lab

FLAGS = ["--each", "--max-restarts", "3", "--peer-timeout", "5", "--term-grace", "1"]
FLAGS += ["--on-exit", "echo $RANKGUARD_EXIT_CODE >>told", "--on-restart", "sleep 0.2"]
FLAGS += ["--checkpoint-dir", "saves"]
PROGRAM = """
    import decimal, glob, zipfile
    attempt = os.environ["RANKGUARD_ATTEMPT"]
    os.makedirs("saves", exist_ok=True)
    for path in glob.glob(f"saves/{me()}-*"): zipfile.ZipFile(path)  # it raises if one is torn
    while not os.path.exists("go"):
        with open("writes", "a") as file: file.write(f"{attempt} {me()}\\n")
        with zipfile.ZipFile(f"saves/{me()}-{time.time()}.pt", "w") as save:
            save.writestr("save/data.pkl", "weights"), save.fp.flush(), time.sleep(0.02)
    mark(f"done{me()}.{attempt}")
    """
SIZE = 2


def pythons(job, standbys):
    """The ranks of the latest attempt that has written, or the processes of a later one."""
    latest, found = writes(job.box)[-1][0], []
    for process in job.survivors():
        with contextlib.suppress(psutil.Error):
            attempt = int(process.environ().get("RANKGUARD_ATTEMPT", 0))
            if "task.py" in process.cmdline()[1:2] and (attempt > latest) == standbys:
                found.append(process)
    return found


def writes(box):
    lines = (box.dir / "writes").read_text().split("\n")[:-1] if box.has("writes") else []
    return [tuple(map(int, line.split())) for line in lines]


def await_attempt(box, number):
    until(lambda: {(number, rank) for rank in range(SIZE)} <= {*writes(box)}, f"attempt {number}")


def strike(job, lab, fault, rng):
    """True if the attempt must fail of it."""
    if fault == "partition":
        lab.do("partition", "node2")
        return True
    for process in pythons(job, standbys=fault == "kill standby")[: rng.randint(1, SIZE)]:
        with contextlib.suppress(psutil.Error):
            process.send_signal(signal.SIGKILL)
    return fault == "kill rank"


def soak(seed, rng, form):
    form = "local" if form == "alone" else form
    faults = rng.choices(["kill rank", "kill standby"], k=rng.randint(1, 2))
    if form == "srun front" and rng.random() < 0.5:
        faults[0] = "partition"
    flags = [
        *FLAGS,
        *["--warm"] * (rng.random() < 0.7),
        "--restart-delay",
        rng.choice(["0", "0.3"]),
    ]
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        box, lab = (
            stack.enter_context(contextlib.closing(Sandbox(folder, rng.choice(BUILDS)))),
            None,
        )
        if "srun" in form:
            lab = stack.enter_context(Lab(rng.choice(["pgid", "linuxproc"])))
            words = [shlex.join(["rankguard", *flags]), "srun -N2 -n2"]
            line = " ".join(words[:: 1 if "front" in form else -1])
            job, _ = lab.submit(box, f"exec {line} python {box.write(PROGRAM)}", "-N3", "-k")
        else:
            job = box.start(PROGRAM, *flags, n=SIZE, form=form)
        try:
            attempt = 1
            for fault in faults:
                await_attempt(box, attempt)
                time.sleep(rng.uniform(0, 1.5))
                attempt += strike(job, lab, fault, rng)
            await_attempt(box, attempt)
            (box.dir / "go").touch()
            until(lambda: box.has("told") and not job.survivors(), "the end")
            assert (box.dir / "told").read_text() == "0\n", "--on-exit did not run once, with 0"
            assert len(job.record["attempts"]) == attempt, "it had the wrong number of attempts"
            assert all(box.has(f"done{rank}.{attempt}") for rank in range(SIZE)), "a false success"
            order = [number for number, _ in writes(box)]
            assert order == sorted(order), "an old rank wrote beside a new one"
            return "recovered", None
        except AssertionError as error:
            output = (box.dir / "output").read_text() if lab else job.err
            return (
                "BROKEN",
                f"seed {seed}: {box.build}, {form}, {flags}, {faults}: {error}\n{output}",
            )
