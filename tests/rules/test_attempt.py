"""The rules, on a fake clock."""

import math
import random

import pytest
from story import PROBE, kinds, run_out, running

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HUB, Diagnose, Say
from rankguard_launcher.rules.attempt.stages import Done, Ending, Stopping
from rankguard_launcher.rules.hang.blame import diagnose


def any_event(rng, size, each):
    rank, batch, code = rng.randrange(size), f"1.{rng.randrange(2)}", rng.choice([0, 0, 1, 7, 137])
    common = [
        (
            rank,
            p.Ended("rank", code, "ended", gone=not code or rng.random() < 0.7, by_peer=code == 1),
        ),
        (rng.choice([rank, HUB]), p.Signalled(rng.choice([2, 15]), again=rng.random() < 0.1)),
        (rng.choice([rank, HUB]), p.Lost("gone", reachable=rng.random() < 0.3)),
        (HUB, p.LauncherExited("srun", 1)),
        (rank, p.Noticed("asked")),
        (rank, PROBE),
        *[
            (rank, e)
            for e in (
                p.RollCallAnswer(),
                p.StepFrozen(rank, True),
                p.NoticeHeeded(),
                p.Ready(),
                p.EnteredMpiInit(),
            )
        ],
        (rank, p.Progress(True, True)),
        (rank, p.Phases(["a"], rng.choice([None, 5, 50]))),
    ]
    served = [
        (0, p.Ended("task", code, "ended", gone=not code or rng.random() < 0.7)),
        (0, p.Ended("helper", code, "ended")),
        (rank, p.BatchFailed(batch, "Error", True)),
        *[(0, event) for event in (p.BatchDrained(batch), p.BatchSeen(batch), p.Idle())],
    ]
    return rng.choice(common if each else common + served * 2)


@pytest.mark.parametrize("seeds", [range(start, start + 1500) for start in range(0, 6000, 1500)])
def test_any_order_of_events_gives_one_true_verdict_in_time(seeds):
    for seed in seeds:
        try:
            check_random_job(random.Random(seed))
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error


def check_random_job(rng):
    size, each = rng.randint(1, 4), rng.random() < 0.4
    stall = rng.choice([math.inf, 100])
    job = running(size, serve=not each, stall_timeout=stall, stop_timeout=rng.choice([20, 120]))
    settings, now, limit, failed, first = job.settings, 0.0, math.inf, False, None
    ended, terminates = set(), 0
    for _ in range(rng.randint(1, 25)):
        later = now + rng.choice([0, 0, 0.01, 0.3, 10, 70])
        while job.deadline <= later:
            now = max(now, job.deadline)
            terminates += sum(isinstance(a, p.Terminate) for _, a in job.step(now))
        if job.is_done:
            break
        now = later
        rank, event = any_event(rng, size, each)
        if isinstance(event, p.Ended):
            if (rank, event.role) in ended or (
                event.role == "helper" and not isinstance(job.stage, Stopping | Ending)
            ):
                continue
            ended.add((rank, event.role))
        is_live = not job.is_ending
        is_bad = isinstance(event, p.Failed | p.Signalled | p.Lost | p.LauncherExited)
        is_bad |= isinstance(event, p.Ended) and event.role != "helper" and event.code != 0
        failed |= is_live and is_bad
        terminates += sum(isinstance(a, p.Terminate) for _, a in job.step(now, [(rank, event)]))
        if is_bad or (isinstance(event, p.Ended) and event.role == "task"):
            limit = min(limit, now + settings.stop_timeout + settings.term_grace + 1)
        if first:
            assert job.findings.causes[0].kind == first, "the first cause changed"
        first = job.findings.causes[0].kind if job.findings.causes else None
    if limit == math.inf:
        return
    end = run_out(job, now)
    # Ranks that heed a notice keep their time to save when rankguard in front is killed.
    notice_ends = job.stop.noticed_at + settings.checkpoint_timeout
    if job.stop.is_heeded and job.launcher.front_loss:
        limit = max(limit, notice_ends + settings.stop_timeout + settings.term_grace + 1)
    assert end <= limit + (settings.checkpoint_timeout if job.stop.signum else 0)
    assert terminates <= 1
    verdict = job.verdict()
    assert not failed or (verdict.code != 0 and verdict.status != "FINISHED")
    assert (verdict.status == "FINISHED") == (not verdict.causes)
    job.step(end, [any_event(rng, size, each) for _ in range(5)])
    assert job.verdict() == verdict


def test_a_clean_job_waits_for_nothing():
    job = running(2)
    story = [(0, p.Connected()), (0, p.Ended("task", 0)), (0, p.Idle()), (0, p.Ended("helper", 0))]
    story += [(rank, event) for event in (p.Ended("rank", 0), p.CleanedUp([])) for rank in (0, 1)]
    orders = [type(order) for _, order in job.step(0, story)]
    assert orders == [p.Drain, p.StopServers, p.Terminate]
    assert (job.stage, job.verdict().code, job.verdict().status) == (Done(), 0, "FINISHED")


@pytest.mark.parametrize(
    ("event", "kind"),
    [((1, PROBE), "probe-failed"), (None, "stall"), ((0, p.Ended("helper", 23)), "stop-failed")],
)
def test_everything_is_still_watched_during_the_drain(event, kind):
    job = running(stall_timeout=10, stop_helper=["helper"])
    job.step(0, [(0, p.Progress(True, True)), (0, p.Ended("task", 0))])
    job.step(1, [event] if event else [])
    assert run_out(job) < 25 and kinds(job) == [kind]


def test_causes_of_one_instant_go_probe_watchdog_helper_main_and_none_is_dropped():
    job = running(stall_timeout=10, stop_helper=["helper"])
    job.step(0, [(0, p.Progress(True, True))])
    job.step(11, [(0, p.Ended("task", 5)), (0, p.Ended("helper", 23)), (1, PROBE)])
    assert kinds(job) == ["probe-failed", "stall", "stop-failed", "task-failed"]
    assert job.verdict().code == 5


def test_a_status_that_follows_our_term_is_not_the_tasks_own():
    job = running()
    job.step(1, [(1, PROBE), (0, p.Ended("task", 143, ours=True))])
    assert job.verdict().code == 122


def test_a_batch_that_fails_of_a_ranks_death_is_not_the_cause():
    job = running()
    job.step(1, [(1, p.BatchFailed("1.1", "MPI.Exception", True)), (0, p.Ended("task", 1))])
    job.step(1.01, [(2, p.Ended("rank", 137)), *[(rank, p.RollCallAnswer()) for rank in range(3)]])
    assert (job.verdict().code, kinds(job)[0]) == (137, "rank-died")


def test_a_batch_that_drains_and_is_seen_is_forgotten_whatever_the_order():
    facts = [
        (1, p.BatchFailed("1.1", "E", True)),
        (0, p.BatchDrained("1.1")),
        (0, p.BatchSeen("1.1")),
    ]
    for turn in range(3):
        job = running()
        job.step(1, facts[turn:] + facts[:turn])
        assert job.deadline == math.inf


def test_a_process_that_kill_cannot_end_is_named():
    job = running(1, serve=False)
    job.step(1, [(0, p.Ended("rank", 0)), (0, p.CleanedUp(["pid 7 (python)"]))])
    assert job.verdict().left == ("pid 7 (python) on host0",)


def test_the_agreed_step_is_past_every_ranks():
    job = running(serve=False)
    job.step(
        1, [(0, p.Noticed("asked")), (0, p.StepFrozen(41, True)), (1, p.StepFrozen(None, False))]
    )
    assert job.step(1, [(2, p.StepFrozen(42, True))]) == [(HUB, p.StopAt(43))]


@pytest.mark.parametrize("timeout", [0.5, 3, 60, 3600])
def test_a_stall_is_acted_on_within_a_tenth_of_its_timeout(timeout):
    assert (
        timeout
        < running(serve=False, stall_timeout=timeout).deadline
        < timeout + max(timeout / 20, 0.25)
    )


def test_stall_timeouts_for_the_start_for_phases_and_for_saving():
    job = running(serve=False, stall_timeout=10, stall_start_timeout=100)
    assert round(job.deadline, -1) == 100
    for event, timeout in [
        ((0, p.Progress(True, False)), 10),
        ((0, p.Phases(["a"], 50)), 50),
        ((1, p.Phases(["b"], 20)), 50),
        ((0, p.Phases([], None)), 20),
        ((0, p.Noticed("asked")), 600),
    ]:
        job.step(0, [event, *((rank, p.StepFrozen(None, True)) for rank in range(3))])
        assert timeout < job.deadline < timeout * 1.05


def test_a_warning_is_given_once_for_each_stall():
    job = running(serve=False, stall_timeout=10, stall_action="warn")
    assert [type(action) for _, action in job.step(11)] == [Diagnose]
    nobody = p.Diagnosed(None, "", "", purpose=p.WARNING)
    assert [type(action) for _, action in job.step(11, [(HUB, nobody)])] == [Say]
    assert job.deadline == math.inf and not kinds(job)
    job.step(20, [(0, p.Progress(True, False))])
    assert 30 < job.deadline < 31


@pytest.mark.parametrize(
    ("beats", "stacks", "blamed"),
    [
        ([5, 4, 5], "aaa", 1),
        ([5, 5, 5], "aab", None),
        ([4, 4, 5], "abc", None),
        ([0, 0], "ab", None),
    ],
)
def test_who_is_blamed_for_a_stall(beats, stacks, blamed):
    facts = {
        rank: {"running": True, "stopped": False, "beats": count, "stack": stack}
        for rank, (count, stack) in enumerate(zip(beats, stacks, strict=True))
    }
    assert diagnose(facts).rank == blamed
