"""Whatever surrounds a job, its ranks see with rankguard what they see without it.

`TEST_SURROUNDINGS=FIRST:LAST` runs other seeds.
"""

import os
import signal

import pytest
from surroundings import Case, observe

IN_CI, IN_ALL = 18, 96
OURS = ("RANKGUARD_", "_RANKGUARD_")
# These name ports, pids and descriptors, and so differ from one bare run to the next.
LAUNCHERS = ("PMI", "OMPI_", "OPAL_", "PRTE_", "HYD", "MPI", "SLURM", "SRUN_", "TEST_JOB_MARK")
# With -n we are the launcher, and these are as torchrun has them.
AS_LAUNCHER = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")
AS_LAUNCHER += ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "PATH", "LD_LIBRARY_PATH", "streams", "ignored")


def cases():
    first, last = map(int, os.environ.get("TEST_SURROUNDINGS", f"0:{IN_ALL - 1}").split(":"))
    for seed in range(first, last + 1):
        case = Case.of(seed)
        marks = [pytest.mark.repeat] * (seed >= IN_CI)
        yield pytest.param(case, id=f"{seed}-{case.way}", marks=marks)


def differences(bare, ours, case):
    def flat(report):
        return {
            name or topic: "" if name.startswith(LAUNCHERS) else value
            for topic, values in report.items()
            for name, value in (values if isinstance(values, dict) else {"": values}).items()
            if not (name or topic).startswith(OURS + AS_LAUNCHER * (case.way.form == "local"))
        }

    bare, ours = flat(bare), flat(ours)
    hook, separator, rest = ours.pop("PYTHONPATH").partition(":")
    assert hook.rstrip("/").endswith("rankguard/_hook")
    ours |= {"PYTHONPATH": rest} if separator else {}
    names = bare.keys() | ours.keys()
    return {n: (bare.get(n), ours.get(n)) for n in names if bare.get(n) != ours.get(n)}


@pytest.mark.parametrize("case", list(cases()))
def test_as_bare(case, labs, tmp_path_factory):
    lab = labs(case.proctrack, nodes=2) if case.way.on_slurm else None
    folder = tmp_path_factory.mktemp("s") / "job"
    bare, ours = (observe(case, folder, is_guarded, lab) for is_guarded in (False, True))
    story = f"{case}\nbare: {bare.code} {bare.output}\nours: {ours.code} {ours.output}"
    assert not ours.survivors, story
    for rank in case.ranks:
        assert ours.reports[rank] and bare.reports[rank], story
        found = differences(bare.reports[rank], ours.reports[rank], case)
        assert not found, f"{found}\n{story}"
        expected = [name for name, _ in bare.signals[rank]]
        got = [name for name, _ in ours.signals[rank]]
        assert got == (list(case.signals) if case.signals_a_launcher else expected), story
    if bare.code or ("full" in case.streams and case.way.form == "local"):
        assert ours.code, story
    else:
        endings = [name for name in case.signals if name in ("TERM", "INT", "HUP")]
        assert ours.code == (128 + signal.Signals[f"SIG{endings[0]}"] if endings else 0), story
    for our_lines, bare_lines in zip(ours.output, bare.output, strict=True):
        if "full" not in case.streams:  # at which a launcher may give up at any point
            assert of_ranks(our_lines) == of_ranks(bare_lines), story


def of_ranks(lines):
    return sorted(line for line in lines if " of rank " in line and "rankguard" not in line)
