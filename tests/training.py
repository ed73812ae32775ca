"""A Hugging Face training on three hosts and a spare, and the faults that a week may bring it."""

import json
import shutil
import signal
import time
from typing import NamedTuple

from each_host import ENDPOINT, Hosts
from harness import PROGRAMS, until
from lab import SCRIPT

FAULTS = (
    "a killed rank",
    "a kill during a save",
    "a hang",
    "a crashed host",
    "a silent host",
    "a pre-empted host",
    "the loss of the first host",
)
RANKGUARD = "rankguard --each --max-restarts 100 --checkpoint-dir out"
_PLACE = f"--nnodes 3 --nproc-per-node 1 --rdzv-endpoint {ENDPOINT}"


class Step(NamedTuple):
    number: int
    host: int
    pid: int
    at: float


class Training(Hosts):
    def __init__(self, box, lab, launcher, arguments):
        """`arguments` are those of programs/gpt.py."""
        self.box, self.lab, self.jobs, self._is_ours = box, lab, {}, launcher.startswith(RANKGUARD)
        self._launcher = f"{launcher} {_PLACE}".split()
        self._command = ["python"] * self._is_ours + [PROGRAMS / "gpt.py", *arguments]
        self._away = None

    def begin(self, has_spare=True):
        known = len(self.steps(0))
        for number in (1, 2, 3):
            self._start(number)
        until(lambda: self.steps(0)[known:], "the first step", 300)
        if has_spare:
            self._start(4, "--spare")
        return self

    def _start(self, number, *our_flags):
        argv = [SCRIPT, "on", self.lab.dir, f"node{number}", *self._launcher]
        env = {"RANKGUARD_KEY": "k", "XDG_STATE_HOME": f"{self.box.dir}/state{number}"}
        env |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "ACCELERATE_USE_CPU": "1"}
        self.jobs[number] = self.box.spawn([*argv, *our_flags * self._is_ours, *self._command], env)

    def steps(self, rank):
        rows = map(str.split, self.box.read(f"steps.{rank}").split("\n")[:-1])
        return [Step(int(n), int(host[4:]), int(pid), float(at)) for n, host, pid, at in rows]

    def step_after(self, moment):
        """The first step that went further than any before that moment, by a later process."""
        steps = self.steps(0)
        old = [step for step in steps if step.at < moment]
        furthest = max(step.number for step in old)
        new = [step for step in steps[len(old) :] if step[1:3] != old[-1][1:3]]
        return next((step for step in new if step.number > furthest), None)

    def strike(self, fault):
        """Returns when it struck."""
        places = [self.steps(rank)[-1] for rank in range(3)]
        victim = next(place for place in reversed(places) if place.host != 1)
        if fault == "a killed rank":
            self._process(victim).kill()
        elif fault == "a hang":
            self._process(victim).suspend()
        elif fault == "a kill during a save":
            saver, known = self._process(places[0]), self._saves()
            while not self._saves() - known:
                time.sleep(0.001)
            saver.kill()
        else:
            self._away = 1 if fault == "the loss of the first host" else victim.host
            return self._take_host_away(fault)
        return time.time()

    def _take_host_away(self, fault):
        at, node = time.time(), f"node{self._away}"
        if fault == "a pre-empted host":
            self.signal(self._away, signal.SIGTERM)
        if fault in ("a silent host", "the loss of the first host"):
            self.lab.do("partition", node)
        if fault in ("a crashed host", "the loss of the first host"):
            self.lab.do("crash", node)
        return at

    def bring_host_back(self):
        number, self._away = self._away, None
        if number:
            self.lab.do("heal", f"node{number}")
            if self.jobs[number].process.poll() is not None:
                self._start(number, "--spare")

    def stop(self):
        for node in self.lab.nodes:
            self.lab.do("crash", node), self.lab.do("heal", node)

    def repair(self):
        """As a person would: end everything, remove a torn checkpoint, and begin again."""
        self.stop()
        for save in self._saves():
            if not (save / "trainer_state.json").exists():
                shutil.rmtree(save)
        self.begin()

    def record(self):
        """The copy that knows of the most attempts."""
        copies = map(json.loads, (p.read_text() for p in self.box.dir.glob("state?/*/jobs/*.json")))
        return max(
            copies, key=lambda record: (len(record["attempts"]), record["finished_at"] or "")
        )

    def _saves(self):
        return set(self.box.dir.glob("out/checkpoint-*"))

    def _process(self, step):
        def is_it(process):
            with open(f"/proc/{process.pid}/status") as status:
                return f"NSpid:\t{process.pid}\t{step.pid}\n" in status

        return next(filter(is_it, self.jobs[step.host].survivors()))
