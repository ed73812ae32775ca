"""Drives a real rank 0 supervisor over TCP with simulated agents, from a few processes.

    .venvs/mpich/bin/python tests/crowd.py 10000 100000

Each agent speaks for eight ranks, in the real protocol and with the real handshake.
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
from collections import Counter

import psutil

from harness import Sandbox, until
from rankguard._wire import net
from rankguard_launcher.model import protocol as p
from rankguard_launcher.system.link import json_line

PROCESSES, PER_HOST = 2, 8


def simulate(ticket, hosts, size, pipe):
    """Reports the time at which the last of these hosts got each order, and obeys `pipe`."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    address = ticket["address"] | {"namespace": "elsewhere", "ips": ["127.0.0.1"]}
    poller, agents, counts = select.epoll(), {}, Counter()
    poller.register(pipe, select.EPOLLIN)
    answers = {b"Start": p.Ready(), b"Ping": p.Ping(), b"RollCall": p.RollCallAnswer()}
    answers |= {b"Terminate": p.CleanedUp([]), b"fail": p.Ended("rank", 7, "exited with 7")}
    for host in hosts:
        ranks = list(range(host * PER_HOST or 1, min((host + 1) * PER_HOST, size)))
        sock = net.dial(address, bytes.fromhex(ticket["key"]), 60)
        names = size, f"host{host}", f"m{host}"
        joined = (p.Joined(rank, *names, version=p.VERSION, ranks_here=PER_HOST) for rank in ranks)
        sock.sendall(b"".join(said([member.rank], member) for member in joined))
        replies = {name: said(ranks, answer) for name, answer in answers.items()}
        replies[b"fail one"] = said(ranks[:1], answers[b"fail"])
        agents[sock.fileno()] = [sock, b"", replies, b'"To", %d, ["Start"' % ranks[-1]]
        poller.register(sock, select.EPOLLIN)
    while counts[b"Exit"] != len(hosts):
        for fd, _ in poller.poll(-1, 4096):
            if fd == pipe.fileno():
                what = pipe.recv()
                for sock, _, replies, _ in list(agents.values())[: None if what == b"fail" else 1]:
                    sock.sendall(replies[what])
                continue
            sock, rest, replies, last_start = agents[fd]
            if not (data := sock.recv(1 << 16)):
                poller.unregister(fd)
            *orders, agents[fd][1] = (rest + data).split(b"\n")
            for order in orders:
                name = b"Start" if last_start in order else order.split(b'"', 2)[1]
                with contextlib.suppress(OSError):
                    sock.sendall(replies[name]) if name in replies else None
                counts[name] += 1
                if counts[name] == len(hosts) and name in (b"Start", b"Terminate", b"Exit"):
                    pipe.send(time.monotonic())


def said(ranks, event):
    return json_line(p.encode(p.From(ranks, p.encode(event))))


def drive(box, size, all_fail, idle=0):
    env = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": str(size), "SLURM_STEP_ID": "0"}
    env["SLURM_GTIDS"] = ",".join(map(str, range(PER_HOST)))
    job = box.spawn(["rankguard", "--each", "sleep", "1000"], env=env)
    launches = box.dir / "state/rankguard/launches"
    ticket = json.loads(until(lambda: list(launches.glob("*-0")), "the ticket")[0].read_text())
    (hub,) = psutil.Process(job.process.pid).children()
    context, pipes, helpers, began = multiprocessing.get_context("fork"), [], [], time.monotonic()
    for number in range(PROCESSES):
        ours, theirs = context.Pipe()
        arguments = ticket, range(number, -(-size // PER_HOST), PROCESSES), size, theirs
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
        pipe.send(b"fail" if all_fail else b"fail one")
    figures["fault to last rank told, s"] = last_told() - fault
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
