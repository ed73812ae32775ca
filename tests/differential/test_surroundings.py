"""Whatever surrounds a job, its ranks see with rankguard what they see without it.

`TEST_SURROUNDINGS=FIRST:LAST` runs other seeds.
"""

import os

import pytest
from surroundings import Case, observe

IN_CI, IN_ALL = 24, 96
OURS = ("RANKGUARD_", "_RANKGUARD_")
# These name ports, pids and descriptors, and so differ from one bare run to the next.
LAUNCHERS = ("PMI", "OMPI_", "OPAL_", "PRTE_", "HYDRA_", "MPI", "SLURM", "SRUN_", "TEST_JOB_MARK")


def cases():
    first, last = map(int, os.environ.get("TEST_SURROUNDINGS", f"0:{IN_ALL - 1}").split(":"))
    for seed in range(first, last + 1):
        case = Case.of(seed)
        marks = [pytest.mark.repeat] * (seed >= IN_CI)
        yield pytest.param(case, id=f"{seed}-{case.way}", marks=marks)


def comparable(report, case):
    variables = {
        name: "" if name.startswith(LAUNCHERS) else value
        for name, value in report["variables"].items()
        if not name.startswith(OURS)
    }
    return report | {"variables": variables}


@pytest.mark.parametrize("case", list(cases()))
def test_as_bare(case, labs, tmp_path_factory):
    lab = labs(case.proctrack, nodes=2) if case.way.on_slurm else None
    folder = tmp_path_factory.mktemp("s") / "job"
    bare, ours = (observe(case, folder, is_guarded, lab) for is_guarded in (False, True))
    story = f"{case}\nbare: {bare.code} {bare.output}\nours: {ours.code} {ours.output}"
    assert not ours.survivors, story
    for rank in case.ranks:
        assert ours.reports[rank] and bare.reports[rank], story
        assert comparable(ours.reports[rank], case) == comparable(bare.reports[rank], case), story
        expected = [name for name, _ in bare.signals[rank]]
        got = [name for name, _ in ours.signals[rank]]
        assert got == (list(case.signals) if case.signals_a_launcher else expected), story
    if not {"TERM", "INT", "HUP"} & set(case.signals):  # for which the exit code is the signal's
        assert bool(ours.code) == bool(bare.code), story
    for our_lines, bare_lines in zip(ours.output, bare.output, strict=True):
        assert of_ranks(our_lines) == of_ranks(bare_lines), story


def of_ranks(lines):
    return sorted(line for line in lines if " of rank " in line and "rankguard" not in line)
