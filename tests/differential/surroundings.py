"""Makes up the surroundings of a job from a seed, and runs programs/probe.py in them."""

import json
import os
import pty
import random
import shlex
import shutil
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil
from compare import Way

from harness import PATIENCE, PROGRAMS, Sandbox, until

FORMS = ("alone", "local", "inside", "front", "srun_inside", "srun_front")
INPUTS = ("terminal", "pipe", "file", "null", "closed")
OUTPUTS = (*INPUTS, "full")
SIGNALS = ("TERM", "INT", "HUP", "USR1", "USR2", "QUIT", "WINCH", "ALRM")
# What a shell may have done before it starts the job.
HABITS = (
    "export RANK=7 WORLD_SIZE=9 LOCAL_RANK=3",
    "export MASTER_ADDR=127.0.0.9 MASTER_PORT=1",
    "export NCCL_DEBUG=INFO TORCH_NCCL_TRACE_BUFFER_SIZE=0",
    "export OMP_NUM_THREADS=3 CUDA_VISIBLE_DEVICES=",
    "export PYTHONPATH=:/nowhere",
    "export PYTHONUNBUFFERED=1 PYTHONDONTWRITEBYTECODE=1",
    "export PYTHONWARNINGS=error PYTHONOPTIMIZE=2",
    "export PYTHONSAFEPATH=1 PYTHONFAULTHANDLER=1",
    "export LC_ALL=C",
    "unset LANG LC_ALL LC_CTYPE",
    "unset USER LOGNAME",
    r"export ODD=$'two\nlines \xff' EMPTY=",
    'module() { echo "$@"; }; export -f module',
    "ulimit -Sn 300",
    "ulimit -Ss 4000 -Sc 0",
    "umask 077",
    "renice -n 3 -p $$ > /dev/null",
    "trap '' HUP",
    "trap '' INT QUIT",
)
TYPED = b"a line of input\n"


def without_closed(streams):
    """A launcher takes a closed stream's number for something else, and then fails or hangs."""
    return tuple("null" if kind == "closed" else kind for kind in streams)


@dataclass(frozen=True)
class Case:
    """A sender is one of these:

    top      kill, to the command that was started
    group    kill, to its process group, as a terminal does
    task     kill, to what the launcher started for each rank
    job      scancel -s SIGNAL JOB
    step     scancel -s SIGNAL JOB.STEP
    """

    way: Way
    proctrack: str
    streams: tuple
    habits: tuple
    sender: str
    signals: tuple

    @classmethod
    def of(cls, seed):
        rng = random.Random(seed)
        form = FORMS[seed % len(FORMS)]
        way = Way(rng.choice(["mpich", "openmpi", "system"]), form)
        streams = rng.choice(INPUTS), rng.choice(OUTPUTS), rng.choice([*OUTPUTS, "same"])
        if form.endswith("inside") or streams[1:] == ("closed", "same"):
            streams = without_closed(streams)
        # With no launcher, RANK and WORLD_SIZE would say that one has started us.
        habits = tuple(rng.sample(HABITS[form == "alone" :], rng.randint(0, 4)))
        ignored = " ".join(habit for habit in habits if habit.startswith("trap")).split()
        names = [name for name in SIGNALS if name not in ignored]
        signals = rng.choices(rng.sample(names, 2), k=rng.choice([0, 1, 2, 3]))
        if signals.count("INT") > 1:  # a second Ctrl-C kills, as it does under every launcher
            signals = ["INT"]
        senders = {
            "inside": ["task"],
            "srun_inside": ["job", "step"],
            "srun_front": ["job", "step"],
        }
        sender = rng.choice(senders.get(form, ["top", "group"]))
        return cls(way, rng.choice(["pgid", "linuxproc"]), streams, habits, sender, tuple(signals))

    @property
    def ranks(self):
        return range(1 if self.way.form == "alone" else 2)

    @property
    def signals_a_launcher(self):
        """In the bare run. Each launcher does something else then, so it gets none."""
        return self.sender in ("top", "group") and self.way.form != "alone"


@dataclass
class Seen:
    code: int
    reports: list  # by rank. None if the rank never got so far
    signals: list  # by rank: each one's name and sender
    output: list  # the lines that came out of standard output, and of standard error
    survivors: list


class Stream:
    """One of the job's standard streams, with our end of it."""

    def __init__(self, fd, kind, folder):
        self.file, self.ends, self._data = folder / f"stream{fd}", [], b""
        arrow = f"{fd}>" if fd else "<"
        if kind == "terminal":
            self.ends = list(pty.openpty())
        elif kind == "pipe":
            self.ends = list(os.pipe()) if fd else list(os.pipe())[::-1]
        self.file.write_bytes(b"" if fd else TYPED)
        targets = {"file": self.file.name, "null": "/dev/null", "full": "/dev/full"}
        target = (targets | {"closed": "&-", "same": "&1"}).get(kind)
        # Opened by its name, a terminal becomes the shell's own.
        own = self.ends and f"{'/dev/fd/' if kind == 'terminal' else '&'}{self.ends[1]}"
        self.redirection = f"{arrow}{target or own}" + (f" {self.ends[1]}>&-" if own else "")
        self._reader = threading.Thread(target=self._read, daemon=True)
        if self.ends and not fd:
            os.write(self.ends[0], TYPED)
        elif self.ends:
            self._reader.start()

    def _read(self):
        with suppress(OSError):  # a terminal's end
            while data := os.read(self.ends[0], 4096):
                self._data += data

    def close(self):
        """Returns its lines."""
        if self.ends:
            os.close(self.ends[1])
            if self._reader.ident:
                self._reader.join(PATIENCE)
            os.close(self.ends[0])
        return (self._data + self.file.read_bytes()).decode(errors="replace").splitlines()


def observe(case, folder, is_guarded, lab):
    folder.mkdir()
    box = Sandbox(folder, case.way.build)
    kinds = case.streams if is_guarded or case.way.form == "alone" else without_closed(case.streams)
    streams = [Stream(fd, kind, folder) for fd, kind in enumerate(kinds)]
    try:
        job = _start(case, box, streams, is_guarded, lab)
        names = [f"report{rank}" for rank in case.ranks]
        until(lambda: all(map(box.has, names)) or job.process.poll() is not None, "the reports")
        reports = [json.loads(box.read(name) or "null") for name in names]
        if all(reports) and (is_guarded or not case.signals_a_launcher):
            _send_signals(case, box, job, reports, lab)
        early_logs = [box.read(f"signals{rank}").splitlines() for rank in case.ranks]
        (folder / "go").touch()
        code = job.process.wait(PATIENCE)
        if code and case.way.form.endswith("inside"):  # the launcher may not have waited for us
            until(lambda: not job.survivors(), "the job's last processes")
        survivors = job.survivors()
        logs = [box.read(f"signals{rank}").splitlines() for rank in case.ranks]
        if "full" in case.streams:  # the first rank's output fails the job, so the other gets TERM
            logs = early_logs
    finally:
        box.close()
        output = [stream.close() for stream in streams][1:]
        shutil.rmtree(folder)
    reports = [report and report["seen"] for report in reports]
    return Seen(code, reports, [list(map(str.split, log)) for log in logs], output, survivors)


def _start(case, box, streams, is_guarded, lab):
    way, size = case.way, len(case.ranks)
    launcher = way.guarded(size) if is_guarded else way.bare(size)
    probe = ["python", shutil.copy(PROGRAMS / "probe.py", box.dir), *set(case.signals)]
    if case.streams[0] not in ("null", "closed"):  # whose end Open MPI 5 never passes on
        probe.append("read")
    start = " ".join(["exec", shlex.join([*launcher, *probe]), *(s.redirection for s in streams)])
    argv = "bash", "-c", "\n".join(["unset PYTHONPATH RANKGUARD_SERVE", *case.habits, start])
    ends = [stream.ends[1] for stream in streams if stream.ends]
    return lab.spawn(box, *argv, pass_fds=ends) if lab else box.spawn(argv, pass_fds=ends)


def _send_signals(case, box, job, reports, lab):
    def have_come():
        logs = (box.read(f"signals{rank}").splitlines() for rank in case.ranks)
        return all(len(log) >= sent for log in logs) or job.process.poll() is not None

    variables = reports[0]["seen"]["variables"]
    for sent, name in enumerate(case.signals, 1):
        signum = signal.Signals[f"SIG{name}"]
        if lab:
            step = f".{variables['SLURM_STEP_ID']}" * (case.sender == "step")
            lab.do("run", "scancel", f"--signal={signum.value}", variables["SLURM_JOB_ID"] + step)
        elif case.sender == "task":
            for report in reports:
                _task_above(psutil.Process(report["pid"])).send_signal(signum)
        else:
            (os.killpg if case.sender == "group" else os.kill)(job.process.pid, signum)
        until(have_come, f"signal {sent} of {case}")
    time.sleep(1 if case.signals else 0)  # for one too many


def _task_above(process):
    while not process.parent().name().startswith(("hydra", "mpirun", "prte", "orte")):
        process = process.parent()
    return process
