"""Drives a real rank 0 supervisor over TCP with simulated peers, from a few processes.

    .venvs/mpich/bin/python tests/crowd.py 1000 10000

The peers speak the real protocol with the real handshake, and start no children.
"""

import contextlib
import json
import multiprocessing
import os
import resource
import select
import sys
import tempfile
import time

import psutil

from harness import Sandbox, until
from rankguard._wire import net
from rankguard_launcher.model import protocol as p
from rankguard_launcher.system.link import line

PROCESSES = 2


def simulate(ticket, ranks, size, pipe):
    """Reports the time at which the last of these ranks got each order, and obeys `pipe`."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    address = ticket["address"] | {"namespace": "elsewhere", "ips": ["127.0.0.1"]}
    poller, peers, counts = select.epoll(), {}, {}
    poller.register(pipe, select.EPOLLIN)
    for rank in ranks:
        sock = net.dial(address, bytes.fromhex(ticket["key"]), 60)
        joined = p.Joined(rank, size, f"host{rank // 8}", f"m{rank // 8}", version=p.VERSION)
        sock.sendall(line(p.encode(joined)))
        peers[sock.fileno()] = [sock, b""]
        poller.register(sock, select.EPOLLIN)
    answers = {
        b"Start": p.Ready(),
        b"Beat": p.Beat(),
        b"RollCall": p.Present(),
        b"Terminate": p.Clean([]),
    }
    answers = {name: line(p.encode(answer)) for name, answer in answers.items()}
    while counts.get(b"Exit") != len(ranks):
        for fd, _ in poller.poll(-1, 4096):
            if fd == pipe.fileno():
                failure = line(p.encode(p.Ended("rank", 7, "exited with 7")))
                for sock, _ in list(peers.values())[: pipe.recv()]:
                    sock.sendall(failure)
                continue
            sock, rest = peers[fd]
            if not (data := sock.recv(1 << 16)):
                poller.unregister(fd)
            *orders, peers[fd][1] = (rest + data).split(b"\n")
            for name in (order.split(b'"')[1] for order in orders):
                with contextlib.suppress(OSError):
                    sock.sendall(answers[name]) if name in answers else None
                counts[name] = counts.get(name, 0) + 1
                if counts[name] == len(ranks) and name in (b"Start", b"Terminate", b"Exit"):
                    pipe.send(time.monotonic())


def drive(box, size, all_fail, idle=0):
    env = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": str(size), "SLURM_STEP_ID": "0"}
    job = box.spawn(["rankguard", "--each", "sleep", "1000"], env=env)
    launches = box.dir / "state/rankguard/launches"
    ticket = json.loads(until(lambda: list(launches.glob("*-0")), "the ticket")[0].read_text())
    (hub,) = psutil.Process(job.process.pid).children()
    context, pipes, helpers, began = multiprocessing.get_context("fork"), [], [], time.monotonic()
    for number in range(PROCESSES):
        ours, theirs = context.Pipe()
        arguments = ticket, range(1 + number, size, PROCESSES), size, theirs
        helpers.append(context.Process(target=simulate, args=arguments, daemon=True))
        helpers[-1].start()
        pipes.append(ours)

    def last_told():
        assert all(pipe.poll(120) for pipe in pipes), job.err
        return max(pipe.recv() for pipe in pipes)

    figures = {"joining, s": last_told() - began}
    if idle:
        time.sleep(1)
        before = sum(hub.cpu_times()[:2])
        time.sleep(idle)
        figures["idle, % of a core"] = (sum(hub.cpu_times()[:2]) - before) / idle * 100
    figures["memory, MiB"] = hub.memory_info().rss / 2**20
    fault = time.monotonic()
    for pipe in pipes if all_fail else pipes[:1]:
        pipe.send(size if all_fail else 1)
    figures["fault to last peer told, s"] = last_told() - fault
    figures["fault to last exit code, s"] = last_told() - fault
    for helper in helpers:
        helper.join()
    job.finish().expect(7, "task-failed")
    return figures


if __name__ == "__main__":
    for count in map(int, sys.argv[1:]):
        for everyone in (False, True):
            with (
                tempfile.TemporaryDirectory() as folder,
                contextlib.closing(Sandbox(folder)) as sandbox,
            ):
                measured = drive(sandbox, count, everyone, idle=0 if everyone else 10)
            rounded = {name: round(value, 3) for name, value in measured.items()}
            print(
                f"{count} simulated, {'all fail' if everyone else 'one fails'}:",
                rounded,
                flush=True,
            )
    os._exit(0)
