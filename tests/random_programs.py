"""Random programs whose ranks talk to each other, each with one planted bug or none.

A program is one list of steps, of which each rank does its own in order, so that without its bug it
cannot deadlock. It is written out in PyTorch, mpi4py or C, and knows nothing of rankguard.
"""

import random
import subprocess
from itertools import pairwise
from typing import NamedTuple

from harness import compiler

LANGUAGES = ("torch", "c", "torch", "mpi4py")
COLLECTIVES = ("all_reduce", "broadcast", "barrier", "all_gather")
BUGS = ("sleep", "leave", "raise", "skip", "tag", "peer", "collective", "order")
_SENDS, _RECEIVES = ("send", "isend"), ("recv", "irecv")


class Act(NamedTuple):
    rank: int
    verb: str
    peer: int | None = None  # for a collective, its group. None for a receive from any rank
    tag: int = 0


class Program(NamedTuple):
    seed: int
    language: str
    size: int
    groups: list[list[int]]  # the first is the world
    acts: list[Act]
    bug: str | None
    culprit: int | None


def make(seed, has_bug=True, language=None):
    rng, language = random.Random(seed), language or LANGUAGES[seed % len(LANGUAGES)]
    size = rng.randint(3, 4 if language == "torch" else 6)
    groups = [range(size), *(rng.sample(range(size), rng.randint(2, size - 1)) for _ in range(2))]
    groups = list(map(sorted, groups))
    acts = [act for tag in range(rng.randint(8, 20)) for act in _step(rng, groups, tag)]
    bugs = [bug for bug in BUGS if (bug, language) != ("raise", "c")]
    while has_bug:
        bug = rng.choice(bugs)
        for at in rng.sample(range(len(acts)), len(acts)):
            if planted := _plant(rng, bug, acts, at, size):
                return Program(seed, language, size, groups, planted, bug, acts[at].rank)
    return Program(seed, language, size, groups, acts, None, None)


def _step(rng, groups, tag):
    kinds = {"collective": 6, "pipeline": 2, "request": 3, "halo": 2, "gather": 1}
    (kind,), group = rng.choices([*kinds], [*kinds.values()]), rng.randrange(len(groups))
    ranks = rng.sample(groups[group], len(groups[group]))
    ring = zip(ranks, [ranks[-1], *ranks], [*ranks[1:], ranks[0]], strict=False)

    def message(a, b):
        return [Act(a, "send", b, tag), Act(b, "recv", a, tag)]

    if kind == "collective":
        verb = rng.choice(COLLECTIVES)
        return [Act(rank, verb, group) for rank in ranks]
    if kind == "pipeline":
        return [act for a, b in pairwise(ranks) for act in message(a, b)]
    if kind == "request":
        return message(*ranks[:2]) + message(*ranks[1::-1])
    if kind == "gather":
        master, *workers = ranks
        return [
            a
            for w in workers
            for a in (Act(w, "send", master, tag), Act(master, "recv", None, tag))
        ]
    return [
        act
        for rank, left, right in ring
        for act in (
            Act(rank, "irecv", left, tag),
            Act(rank, "isend", right, tag),
            Act(rank, "wait"),
        )
    ]


def _plant(rng, bug, acts, at, size):
    """None if the act does not lend itself to that bug."""
    act, before, after = acts[at], acts[:at], acts[at + 1 :]
    is_message = act.verb in _SENDS + _RECEIVES and act.peer is not None
    if bug in ("sleep", "leave", "raise") and act.verb not in ("isend", "wait"):
        return [*before, Act(act.rank, bug), act, *after]
    if bug == "skip" and act.verb in _SENDS + COLLECTIVES:
        return before + after
    if bug == "tag" and is_message:
        return [*before, act._replace(tag=act.tag + 30), *after]
    if bug == "peer" and is_message:
        peer = rng.choice([rank for rank in range(size) if rank not in (act.rank, act.peer)])
        return [*before, act._replace(peer=peer), *after]
    if bug == "collective" and act.verb in COLLECTIVES:
        verb = rng.choice([verb for verb in COLLECTIVES if verb != act.verb])
        return [*before, act._replace(verb=verb), *after]
    if bug == "order" and act.verb == "send" and after[2:3] == [act._replace(verb="recv")]:
        return [*before, after[2], *after[:2], act, *after[3:]]
    return None


_TORCH = """\
import sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, x, works = dist.get_rank(), torch.ones(1), []
groups = [None] + [dist.new_group(ranks) for ranks in {groups}[1:]]
dist.barrier(), print("ready", flush=True)
def wait():
    while works:
        work = works.pop(0)
        work.wait()
{body}
dist.destroy_process_group()
"""
_MPI4PY = """\
import sys, time
from mpi4py import MPI
world = MPI.COMM_WORLD
rank, works = world.rank, []
groups = [world] + [world.Split(0 if rank in ranks else MPI.UNDEFINED) for ranks in {groups}[1:]]
world.barrier(), print("ready", flush=True)
{body}
"""
_C = """\
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>
int main() {{
    int rank, x = 1, y[9], in, count = 0, masks[] = {{{masks}}};
    MPI_Comm world, groups[3];
    MPI_Request works[9];
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(groups[0] = world = MPI_COMM_WORLD, &rank);
    for (int n = 1; n < 3; n++)
        MPI_Comm_split(world, masks[n] >> rank & 1 ? 0 : MPI_UNDEFINED, rank, &groups[n]);
    MPI_Barrier(world), puts("ready"), fflush(stdout);
{body}
    return MPI_Finalize();
}}
"""
# fmt: off
_VERBS = {  # in PyTorch, mpi4py and C
    "all_reduce": ("dist.all_reduce(x, group={group})",
                   "{group}.Allreduce(MPI.IN_PLACE, [bytearray(4), MPI.INT])",
                   "MPI_Allreduce(&x, y, 1, MPI_INT, MPI_MAX, {group})"),
    "broadcast": ("dist.broadcast(x, {first}, {group})", "{group}.bcast(1)",
                  "MPI_Bcast(&x, 1, MPI_INT, 0, {group})"),
    "barrier": ("dist.barrier({group})", "{group}.barrier()", "MPI_Barrier({group})"),
    "all_gather": ("dist.all_gather([x.clone() for _ in range({count})], x, {group})",
                   "{group}.allgather(1)", "MPI_Allgather(&x, 1, MPI_INT, y, 1, MPI_INT, {group})"),
    "send": ("dist.send(x, {peer}, tag={tag})", "world.send(1, {peer}, {tag})",
             "MPI_Send(&x, 1, MPI_INT, {peer}, {tag}, world)"),
    "recv": ("dist.recv(x, {peer}, tag={tag})", "world.recv(None, {peer}, {tag})",
             "MPI_Recv(y, 1, MPI_INT, {peer}, {tag}, world, MPI_STATUS_IGNORE)"),
    "isend": ("works.append(dist.isend(x, {peer}, tag={tag}))",
              "works.append(world.isend(1, {peer}, {tag}))",
              "MPI_Isend(&x, 1, MPI_INT, {peer}, {tag}, world, &works[count++])"),
    "irecv": ("works.append(dist.irecv(x.clone(), {peer}, tag={tag}))",
              "works.append(world.irecv(None, {peer}, {tag}))",
              "MPI_Irecv(&in, 1, MPI_INT, {peer}, {tag}, world, &works[count++])"),
    "wait": ("wait()", "MPI.Request.waitall(works), works.clear()",
             "MPI_Waitall(count, works, MPI_STATUSES_IGNORE), count = 0"),
    "sleep": ("time.sleep(999)", "time.sleep(999)", "sleep(999)"),
    "leave": ("sys.exit()", "sys.exit()", "return MPI_Finalize()"),
    "raise": ("raise ValueError('a bad batch')",) * 2,
}
# fmt: on
_ANY = {"torch": "None", "mpi4py": "MPI.ANY_SOURCE", "c": "MPI_ANY_SOURCE"}


def source(program):
    language, groups, lines = program.language, program.groups, []
    column = list(_ANY).index(language)
    for rank, verb, peer, tag in program.acts:
        members = groups[peer] if verb in COLLECTIVES else [0]
        words = {"peer": _ANY[language] if peer is None else peer, "tag": tag}
        words |= {"group": f"groups[{peer}]", "first": members[0], "count": len(members)}
        statement = _VERBS[verb][column].format(**words)
        line = (
            f"if (rank == {rank}) {statement};"
            if language == "c"
            else f"if rank == {rank}: {statement}"
        )
        lines.append(f"    {line}")
    last = _VERBS["barrier"][column].format(group="groups[0]")
    if language == "c":
        masks = ", ".join(str(sum(1 << rank for rank in group)) for group in groups)
        return _C.format(masks=masks, body="\n".join([*lines, f"    {last};"]))
    ending = ["finally:", f"    {last}"] if program.bug == "raise" else [last]
    body = "\n".join(["try:" if program.bug == "raise" else "if True:", *lines, *ending])
    return (_TORCH if language == "torch" else _MPI4PY).format(groups=groups, body=body)


def run(box, program, stall_timeout):
    """Returns the job, once it has ended."""
    name = "program.c" if program.language == "c" else "program.py"
    (box.dir / name).write_text(source(program))
    if program.language == "c":
        subprocess.run([compiler(box.build), name, "-o", "program"], cwd=box.dir, check=True)
    flags = ["--each", "--stall-timeout", stall_timeout, "--stall-start-timeout", "5m"]
    flags += ["--trace-mpi"] * (program.language != "torch") + ["--term-grace", "1"]
    command = ["./program"] if program.language == "c" else ["python", name]
    return box.start(None, *flags, n=program.size, command=command).finish(patience=400)


def outcome(program, record):
    """A cycle is right if the rank with the bug is in it."""
    cause, cycle = record["cause"] or {}, record.get("deadlock", [])
    if cause.get("kind") != "stall" and not (cause and program.bug == "leave"):
        return "did not hang"
    named = cycle if cause["rank"] is None else [cause["rank"]]
    return "nobody" if not named else "right" if program.culprit in named else "wrong"
