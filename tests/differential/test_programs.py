"""A job that succeeds without rankguard succeeds with it, with the same output and files.

To add a case, put a healthy program in programs/. It runs on two ranks as task.py, task.sh or
./task. Comments at its top, such as `# ranks: 1`, can change that:

    run     each rank's command
    shell   a line of bash that starts the job, in which "$@" is the launch line, and
            `$(as_user UID)` a prefix that changes the user
    ranks   how many. One rank's output must agree in order, several ranks' only line for line
    builds  the venvs that suit it
    forms   the ways of starting it that suit it; see compare.Way
    flags   for rankguard
    varies  a pattern for output that is not the same from one bare run to the next
    leaves  what it leaves running for ever when bare. We end that, and say so

In CI half of the programs run, each in one way; their names pick both. `scripts/test --all` runs
each in that way and in its first, and on the oldest and newest Python if it uses Python. With
TEST_EXHAUSTIVE=1 it runs in every way that suits it. TEST_FLAGS=--trace-mpi gives rankguard that
flag in every case.
"""

import os
import re
import shlex
import shutil
import subprocess
import zlib
from pathlib import Path

import pytest
from compare import Way, observe

from harness import venv

PYTHONS = ("oldest", "newest")
# These are slow, and a test in tests/jobs has the same behaviour. So only --all runs them.
REPEATS = ("torchrun_restarts", "torch_store_outlives_rank_0", "torch_groups_come_and_go")
REPEATS += ("torch_own_rendezvous", "mlflow_own_experiment", "many_programs_few_descriptors")
REPEATS += ("mpi_peers_talk_on",)
COMMANDS = {".py": "python task.py", ".sh": "bash task.sh", ".c": "./task"}
# For `shell` lines. The user may read everything, since the checkout can be in root's home.
PRELUDE = """set -e -o pipefail
as_user() {
    echo setpriv --reuid "$1" --regid "$1" --clear-groups --securebits +no_setuid_fixup \\
        --inh-caps +dac_read_search --ambient-caps +dac_read_search
}
"""
DEFAULTS = {
    "shell": 'exec "$@"',
    "ranks": "2",
    "builds": "mpich openmpi system oldest newest",
    "forms": "local inside front srun_inside srun_front",
    "flags": "",
    "varies": "",
    "leaves": "",
}


class Program:
    def __init__(self, path):
        self.path, self.source = path, path.read_text()
        self.header = DEFAULTS | {"run": COMMANDS[path.suffix]}
        for key, value in re.findall(r"^(?:#|//) ([a-z]+): (.*)", self.source, re.M):
            assert key in self.header, f"{path.name} has an unknown header: {key}"
            self.header[key] = value

    def ways(self):
        uses_python = self.path.suffix == ".py" or "python" in self.source
        first, *rest = [
            Way(build, form)
            for build in self.header["builds"].split()
            for form in self.header["forms"].split()
            if uses_python or build not in PYTHONS
        ]
        if os.environ.get("TEST_EXHAUSTIVE"):
            return [first, *rest]
        groups = [[way for way in rest if way.build == p and not way.on_slurm] for p in PYTHONS]
        groups.append([way for way in rest if way.build not in PYTHONS])
        pick = zlib.crc32(self.path.name.encode())
        if "MPI" not in self.source and pick % 4 and not first.on_slurm:
            groups.pop()
        return [
            first,
            *(ways[(pick // 4 + n) % len(ways)] for n, ways in enumerate(groups) if ways),
        ]

    def install(self, folder, build):
        folder.mkdir()
        shutil.copy(self.path, folder / f"task{self.path.suffix}")
        if self.path.suffix == ".c":
            compiler = "mpicc" if "<mpi.h>" in self.source else "gcc"
            compiler = shutil.which(compiler, path=f"{venv(build)}:/usr/bin")
            subprocess.run([compiler, "-pthread", "task.c", "-o", "task"], cwd=folder, check=True)

    def argv(self, launcher):
        shell = ["bash", "-c", PRELUDE + self.header["shell"], "bash"]
        return [*shell, *launcher, *shlex.split(self.header["run"])]

    def lines(self, output):
        lines = re.sub(self.header["varies"].encode(), b"", output).splitlines(keepends=True)
        return lines if self.header["ranks"] == "1" else sorted(lines)


def cases():
    for path in sorted(Path(__file__).with_name("programs").glob("*.*")):
        program = Program(path)
        ways = program.ways()
        in_ci = ways[zlib.crc32(path.stem.encode()) % len(ways)]
        is_left_out = zlib.crc32(path.name.encode()) >> 8 & 1
        for way in ways:
            marks = [pytest.mark.repeat] * (way != in_ci or path.stem in REPEATS or is_left_out)
            yield pytest.param(program, way, id=f"{path.stem}-{way}", marks=marks)


@pytest.mark.parametrize(("program", "way"), list(cases()))
def test_as_bare(program, way, labs, tmp_path_factory):
    header = program.header
    lab = labs(nodes=2) if way.on_slurm else None
    seed = tmp_path_factory.mktemp("d") / "seed"  # short, for the sake of sockets in TMPDIR
    program.install(seed, way.build)

    argv = program.argv(way.bare(int(header["ranks"])))
    bare = observe(seed, way, argv, lab, settle=not header["leaves"])
    assert bare.code == 0, f"it fails bare: {bare.err[-3000:].decode(errors='replace')}"
    given = {path.name for path in seed.iterdir()}
    made = any(data for name, (_, data) in bare.files.items() if name not in given)
    assert program.lines(bare.out + bare.err) or made, "it gives nothing to compare"

    if lab:
        lab.clear_shared_memory()  # Open MPI 5 leaves the file of a world of one
    flags = shlex.split(f"{header['flags']} {os.environ.get('TEST_FLAGS', '')}")
    argv = program.argv(way.guarded(int(header["ranks"]), flags))
    ours = observe(seed, way, argv, lab)
    assert ours.code == 0, ours.err[-3000:].decode(errors="replace")
    errors, named = re.subn(
        rb"rankguard: ended these processes, which the job had left running: .*\n", b"", ours.err
    )
    assert bool(named) == bool(header["leaves"]), ours.err
    assert program.lines(errors) == program.lines(bare.err)
    assert program.lines(ours.out) == program.lines(bare.out)
    leaked = "/dev/shm/mpich_shm_"  # by MPICH, unless Python gets to exit in the usual way
    assert ours.files == {name: it for name, it in bare.files.items() if leaked not in name}
    assert not ours.survivors
    if lab:
        lab.assert_no_shared_memory()
