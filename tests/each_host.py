"""One rankguard on each of the lab's nodes, with no Slurm, and each with its own state folder."""

import contextlib
import signal

import psutil

from harness import until
from lab import SCRIPT

ENDPOINT = "node1:29400"
# It notes each attempt's start, and saves when it is told to stop. A file ends it.
STEPPER = """
    attempt, host = os.environ["RANKGUARD_ATTEMPT"], os.uname().nodename
    rankguard.should_stop()
    mark(f"up.{attempt}.{host}.{os.environ['LOCAL_RANK']}")
    log(f"attempt {attempt} of {os.environ['WORLD_SIZE']}")
    while not os.path.exists("done"):
        if rankguard.should_stop():
            time.sleep(0.3); log("saved"); break
        if os.path.exists(f"crash.{attempt}.{me()}"): sys.exit(7)
        if os.path.exists("hang"): hang()
        rankguard.heartbeat(); time.sleep(0.05)
    """
FAULTS = {
    "crash": (7, "task-failed"),
    "hang": (123, "stall"),
    "term": (143, "signal"),
    "lost": (122, "node-lost"),
}


class Hosts:
    def __init__(self, box, lab, flags, source=STEPPER):
        self.box, self.lab, self.jobs = box, lab, {}
        self.flags = f"--each --rdzv-endpoint {ENDPOINT} --nproc-per-node 2 --term-grace 1 {flags}"
        self.command = ["python", box.write(source)]

    def start(self, *numbers, flags="", env=None):
        for number in numbers:
            own = {} if number == 1 else {"XDG_STATE_HOME": f"{self.box.dir}/state{number}"}
            words = f"{self.flags} {flags}".format(number=number - 1).split()
            argv = [SCRIPT, "on", self.lab.dir, f"node{number}", "rankguard", *words, *self.command]
            self.jobs[number] = self.box.spawn(argv, {"RANKGUARD_KEY": "k"} | own | (env or {}))
        return self

    def await_attempt(self, attempt, *numbers):
        for number in numbers:
            for local_rank in (0, 1):
                self.box.marked(f"up.{attempt}.node{number}.{local_rank}")
        return self

    def signal(self, number, signum=signal.SIGTERM):
        self.guard(number).send_signal(signum)

    def guard(self, number):
        """Once it has its worker. Until then the lab's script may have other children."""

        def find():
            with contextlib.suppress(psutil.Error):
                children = psutil.Process(self.jobs[number].process.pid).children()
                return [one for one in children if "python" in one.exe() and one.children()]

        return until(find, f"host {number}'s rankguard")[0]

    def touch(self, name):
        (self.box.dir / name).touch()

    def codes(self, *numbers):
        return [self.jobs[number].finish().code for number in numbers or sorted(self.jobs)]

    def suffer(self, fault):
        """Returns the three hosts' codes."""
        watch = {"hang": "--stall-timeout 3 --stall-start-timeout 1m", "lost": "--peer-timeout 4"}
        self.start(3, 2, 1, flags=watch.get(fault, "")).await_attempt(1, 1, 2, 3)
        if fault == "term":
            self.signal(2)
        elif fault == "lost":
            self.lab.do("partition", "node3")
        else:
            self.touch({"crash": "crash.1.5", "hang": "hang"}[fault])
        codes = self.codes()
        self.lab.do("heal", "node3")
        self.jobs[1].expect(*FAULTS[fault])
        saves = sum("saved" in path.read_text() for path in self.box.dir.glob("log?"))
        assert fault != "term" or saves == 6
        return codes
