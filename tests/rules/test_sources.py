"""What counts as progress, the learnt rule, and the timeouts of collectives."""

from math import inf

import pytest
from story import causes, ended, from_all, kinds, run_out, running, to_all

from rankguard_launcher.model import protocol as p


def sign(source, rank=0):
    return [(rank, p.Progress(True, False, source))]


def counts(job, source, now):
    before = job.deadline
    job.step(now, sign(source))
    return job.deadline > before


def steady(times, **settings):
    job = running(serve=False, **settings)
    for now in times:
        job.step(now, sign(p.OUTPUT))
    return job


def test_each_more_telling_source_puts_the_others_aside():
    job = running(serve=False, stall_timeout=100)
    assert counts(job, p.OUTPUT, 1)
    job.step(1, from_all(p.ProcessGroup(True)))
    assert counts(job, p.OUTPUT, 2), "no collective has been called yet"
    assert counts(job, p.COLLECTIVES, 3) and not counts(job, p.OUTPUT, 4)
    assert counts(job, p.HEARTBEATS, 5) and not counts(job, p.COLLECTIVES, 6)
    job.step(110)
    assert causes(job)[0][3].endswith("judging by heartbeats")


def test_a_pattern_is_all_that_counts():
    job = running(serve=False, stall_timeout=100, progress_pattern="loss")
    assert not counts(job, p.HEARTBEATS, 1) and counts(job, p.PATTERN, 2)


def test_beside_a_stall_file_output_hides_no_stall():
    job = running(serve=False, stall_timeout=100, stall_file="log")
    assert not counts(job, p.OUTPUT, 1) and counts(job, "", 2) and counts(job, p.HEARTBEATS, 3)


def test_the_clock_starts_anew_when_the_group_is_gone():
    job = running(serve=False, stall_timeout=100)
    job.step(1, [*from_all(p.ProcessGroup(True)), *sign(p.COLLECTIVES)])
    job.step(50, [(2, p.ProcessGroup(False))])
    assert job.deadline == 105
    job.step(90, [(1, p.ProcessGroup(False))])
    assert job.deadline == 194 and counts(job, p.OUTPUT, 91)


@pytest.mark.parametrize(("imports", "deadline"), [(False, 11.4), (True, 1006)])
def test_output_ends_the_start_unless_the_program_may_yet_heartbeat(imports, deadline):
    job = running(serve=False, stall_timeout=10, stall_start_timeout=1000)
    job.step(1, [(0, p.Imported())] * imports + sign(p.OUTPUT))
    assert job.deadline == deadline


@pytest.mark.parametrize(
    ("times", "deadline"),
    [
        ([1, 2, 3, 4], inf),
        ([1] * 9, inf),
        ([1, 2, 3, 4, 5], 310),
        ([900, 901, 961, 962, 963], 1568),
    ],
)
def test_the_learnt_rule_is_ten_of_the_longest_gap_and_five_minutes(times, deadline):
    assert steady(times).deadline == deadline


def test_with_no_flag_it_warns_once_and_ends_nothing():
    job = steady(range(1, 6))
    assert job.step(310) == to_all(p.Diagnose(p.WARNING))
    ((_, said),) = job.step(311, to_all(p.Diagnosed(2, "rank 2 naps", "stack", purpose=p.WARNING)))
    assert said.text.endswith("judging by output; rank 2 naps (on host2). The job goes on.\nstack")
    assert job.deadline == inf and not kinds(job)
    job.step(1005, sign(p.OUTPUT))
    assert job.deadline == 1005 + 10 * 1000 + 5, "that gap was a healthy one"


def test_with_auto_it_ends_the_job():
    job = steady(range(1, 6), learns_stall=True)
    run_out(job)
    assert (kinds(job), job.verdict().code) == (["stall"], 123)


def test_a_served_job_that_rests_between_batches_learns_no_gap_from_it():
    job = running()
    for now in range(0, 10_000, 2000):
        (
            job.step(now, [(0, p.Progress(False, True))]),
            job.step(now + 1, [(0, p.Progress(True, False))]),
        )
    job.step(10_000, [(0, p.Progress(False, True))])
    assert job.deadline == 10_305


@pytest.mark.parametrize("absent", [2, None])
def test_a_timeout_puts_the_absent_rank_first_and_keeps_the_code(absent):
    job = running(serve=False)
    orders = job.step(1, [(0, ended(5, timed_out=True)), (1, ended(5, timed_out=True))])
    assert orders.count((p.HUB, p.Diagnose(p.TIMEOUT))) == 1
    job.step(1, to_all(p.Diagnosed(absent, "late" if absent else "", "stack", purpose=p.TIMEOUT)))
    run_out(job)
    why = "late" if absent else "rankguard cannot tell which rank is at fault"
    assert causes(job)[0] == ("task-failed", 5, absent, f"{why}; rank 0 timed out")
    assert causes(job)[1][2] == 0 and job.verdict().code == 5


def test_a_timeout_behind_another_failure_changes_no_blame():
    job = running(serve=False)
    job.step(1, [(2, ended(3))]), job.step(1.1, [(0, ended(1, timed_out=True))])
    job.step(1.1, to_all(p.Diagnosed(1, "late", "", purpose=p.TIMEOUT)))
    run_out(job)
    assert causes(job)[0][1:3] == (3, 2)


def test_a_trouble_that_all_ranks_have_is_said_once():
    orders = running(serve=False).step(1, from_all(p.Warn("log", "full")))
    assert orders == to_all(p.Say("rank 0 on host0: full"))
