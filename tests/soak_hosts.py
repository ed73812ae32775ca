"""The soak's jobs with one command on each host. The hosts go and come at random moments."""

import contextlib
import json
import signal
import tempfile
import time

import psutil

from each_host import Hosts
from harness import Sandbox, until
from lab import Lab
from soak_recovery import writes

PROGRAM = """
    attempt = os.environ["RANKGUARD_ATTEMPT"]
    rankguard.should_stop(), mark(f"up{me()}.{attempt}")
    while not os.path.exists("go") and not rankguard.should_stop():
        with open("writes", "a") as file: file.write(f"{attempt} {me()}\\n")
        time.sleep(0.05)
    time.sleep(0.3), mark(f"saved{me()}.{attempt}")
    """
FLAGS = "--max-restarts 9 --peer-timeout 5 --last-call 0.5 --startup-timeout 60 --stop-timeout 20"
FAULTS = ["kill rank", "partition", "crash", "power cut", "kill guard", "kill worker", "pre-empt"]


def strike(hosts, fault, number, rng):
    """The host comes back, by itself or with a new command. That may find the job full."""
    lab, node, job = hosts.lab, f"node{number}", hosts.jobs[number]
    if fault in ("partition", "power cut"):
        lab.do("partition", node)
    if fault in ("crash", "power cut"):
        lab.do("crash", node)
    with contextlib.suppress(psutil.Error):
        if fault == "kill rank":
            for rank in [one for one in job.survivors() if "RANK" in one.environ()][:1]:
                rank.kill()
        elif fault == "kill guard":
            hosts.guard(number).kill()
        elif fault == "kill worker":
            hosts.guard(number).children()[0].kill()
        elif fault == "pre-empt":
            hosts.signal(number)
    time.sleep(rng.uniform(0, 8 if fault in ("partition", "power cut") else 2))
    lab.do("heal", node)
    if fault not in ("kill rank", "partition"):
        job.finish(linger=30)
        hosts.start(number, flags="--spare" * (4 in hosts.jobs))


def await_all_at_work(hosts):
    """Returns the attempt, once all six ranks have stayed at it past the peer timeout."""

    def is_steady():
        assert all(job.process.poll() is None for job in hosts.jobs.values()), "it did not recover"
        before = len(writes(hosts.box))
        time.sleep(1)
        recent = set(writes(hosts.box)[before:])
        attempts = {attempt for attempt, _ in recent}
        seen.append(attempts.pop() if len(recent) == 6 and len(attempts) == 1 else None)
        return len(seen) > 7 and len(set(seen[-8:])) == 1 and seen[-1]

    seen = []
    return until(is_steady, "all hosts to be at work", 180)


def soak(seed, rng):
    nodes, has_spare = rng.choice(["3", "3 --node-rank {number}", "1:3", "2:3"]), rng.random() < 0.4
    flags = f"{FLAGS} --nnodes {nodes}" + " --warm" * (rng.random() < 0.3)
    can_lose_one = has_spare or ":" in nodes
    # No fault comes twice: a host whose rank is killed twice running rightly sits out.
    kinds = rng.sample(FAULTS if can_lose_one else FAULTS[:-1], rng.randint(1, 2))
    faults = [(fault, rng.choice([1, 2, 3])) for fault in kinds]
    signalled = rng.choice([None, None, 1, 2, 3])
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Sandbox(folder)) as box,
        Lab(nodes=4) as lab,
    ):
        hosts = Hosts(box, lab, flags, PROGRAM).start(*rng.sample([1, 2, 3], 3))
        if has_spare:
            hosts.start(4, flags="--spare")
        try:
            if rng.random() < 0.7:
                until(lambda: writes(box), "the first attempt")
            for count, (fault, number) in enumerate(faults):
                hosts.guard(number)
                # A majority may be lost if the first host goes while others are away.
                if fault == "pre-empt" or number == 1 or (count and faults[0][1] == 1):
                    await_all_at_work(hosts)
                time.sleep(rng.uniform(0, 1.5))
                strike(hosts, fault, number, rng)
            attempt = await_all_at_work(hosts)
            if not signalled:
                hosts.touch("go")
            else:
                numbers = hosts.jobs if can_lose_one else [signalled]
                for guard in [hosts.guard(number) for number in numbers]:
                    with contextlib.suppress(psutil.Error):
                        guard.send_signal(signal.SIGTERM)
            code = 143 if signalled else 0
            assert set(hosts.codes()) == {code}, "the hosts' codes are wrong"
            records = [
                json.loads(path.read_text()) for path in box.dir.glob("state*/*/jobs/*.json")
            ]
            latest = max(records, key=lambda record: record["finished_at"] or "")
            assert latest["exit_code"] == code, "the record's code is wrong"
            assert all(box.has(f"saved{rank}.{attempt}") for rank in range(6)), "a save was cut"
            order = [number for number, _ in writes(box)]
            assert order == sorted(order), "an old rank wrote beside a new one"
            return "recovered on its hosts", None
        except AssertionError as error:
            story = f"seed {seed}: {flags}, {has_spare=}, {faults}, {signalled=}: {error}"
            return "BROKEN", "\n".join([story, *(f"-- {j.argv[3]}\n{j.err}" for j in box.jobs)])
