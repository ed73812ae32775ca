"""One attempt's rules, story by story: each order, deadline and cause."""

from math import inf

import pytest
from story import (
    INT,
    PROBE,
    SECOND_INT,
    TERM,
    causes,
    ended,
    from_all,
    joining,
    kinds,
    member,
    run_out,
    running,
    stage,
    starting,
    to_all,
)

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HUB
from rankguard_launcher.rules.hang.blame import diagnose
from rankguard_launcher.rules.hang.stacks import grouped

PRESENT, HINT_PRESENT = from_all(p.RollCallAnswer()), from_all(p.RollCallAnswer(for_hint=True))
TRACEBACK = 'Traceback:\n  File "a", line 1\n    f()\nValueError: bad\nnote\n'
RAISES = p.Failing(1, "raised", "trace", by_peer=False, own=True)
WRAPPED, GUESSED = RAISES.replace(own=False), RAISES.replace(own=False, told=False)
AT_BARRIER, IN_MPI, IDLE, UNSEEN = map(p.Waiting, (p.AT_BARRIER, p.IN_MPI, p.IDLE, p.UNSEEN))
BATCH = p.BatchFailed("1.1", TRACEBACK, True)


def first(job):
    return job.verdict().causes[0]


# Start-up


@pytest.mark.parametrize(
    ("in_front", "hub_at", "deputy"),
    [(True, "a", 1), (True, "x", 0), (False, "x", 1), (False, "b", 2)],
)
def test_places_and_a_deputy_that_does_not_share_the_hubs_fate(in_front, hub_at, deputy):
    job = joining(None, in_front)
    job.launcher.machine = hub_at
    members = [(r, p.Joined(r, 3, "h", "aba"[r], free_port=9 + r)) for r in (2, 1, 0)]
    assert job.step(1, members[:2]) == [] and job.deadline == 301
    places = [(0, 2, 0, 2), (0, 1, 1, 2), (1, 2, 0, 2)]
    assert job.step(2, members[2:]) == [(r, p.Start(*places[r], r == deputy, 9)) for r in range(3)]


def test_servers_go_into_mpi_init_together_and_come_out_together():
    job = starting()
    for milestone in p.EnteredMpiInit(), p.FinishedMpiInit():
        assert job.step(1, [(0, milestone), (0, milestone), (1, milestone)]) == []
        assert job.step(1, [(2, milestone)]) == to_all(p.Proceed())
    assert job.step(2, from_all(p.Ready())) == [] and job.deadline == inf
    assert starting().step(1, from_all(p.Ready())) == to_all(p.Proceed(), p.Proceed())


@pytest.mark.parametrize(
    ("events", "rank", "message"),
    [
        ([], None, "the ranks did not connect"),
        ([member(1, 3)], 0, "ranks 0,2 did not connect"),
        (
            [*(member(r, 3) for r in range(3)), (0, p.EnteredMpiInit())],
            1,
            "ranks 1-2 did not call MPI_Init",
        ),
        (
            [*(member(r, 3) for r in range(3)), (0, p.FinishedMpiInit())],
            1,
            "ranks 1-2 did not finish MPI_Init",
        ),
        (
            [*(member(r, 3) for r in range(3)), *from_all(p.FinishedMpiInit()), (1, p.Ready())],
            0,
            "ranks 0,2 did not finish MPI_Init",
        ),
    ],
)
def test_who_held_up_the_start(events, rank, message):
    job = joining(None)
    job.expect_ranks(0), job.step(1, events), job.step(300)
    assert causes(job) == [("deadline", 124, rank, f"{message} within 5 min")]
    assert first(job).hint == "If it only needs longer, raise --startup-timeout."
    job.step(300, from_all(p.CleanedUp([])))
    assert job.is_done


@pytest.mark.parametrize("odd", [member(1, 4), member(1, 3, serve=False)])
def test_ranks_that_disagree(odd):
    job = joining()
    job.step(1, [member(0, 3, serve=True), odd])
    message = "disagrees with the others on --serve or on the number of ranks"
    assert causes(job) == [("setup-failed", 125, 1, message)]
    assert job.step(2, [member(2, 3), (0, p.Failed("setup-failed", 127, "no"))]) == [
        (2, p.Terminate())
    ]
    job.step(2, from_all(p.CleanedUp([]), 2))
    assert kinds(job) == ["setup-failed"] and not job.is_done


def test_input_for_a_rank_that_there_is_not():
    assert causes(starting(stdin_rank=3)) == [
        ("setup-failed", 125, None, "--stdin-rank must be below 3, the number of ranks")
    ]
    assert not kinds(starting(stdin_rank=2)) and not kinds(starting(1))


def test_a_launcher_that_exits_before_its_ranks_begin():
    job = joining()
    job.step(1, to_all(p.LauncherExited("srun", 2)))
    assert causes(job) == [("setup-failed", 125, None, "srun exited with 2 before all ranks began")]
    assert job.is_done and job.verdict().fates == (("never started", [0, 1, 2]),)
    assert first(job).hint == "Its own message, above, should say why."


def test_a_notice_before_the_start_is_kept():
    job = joining(1, notice_signal=12)
    job.step(0, to_all(p.Noticed("asked", 10)))
    assert job.step(1, [member(0, 1)])[1:] == to_all(p.Relay(10), p.Relay(12), p.FreezeStep())


# Who failed first


def test_a_roll_call_comes_before_any_term():
    job = running(serve=False)
    assert (
        job.step(1, [(1, ended(7, detail="words"))]) == to_all(p.RollCall()) and job.deadline == 1.5
    )
    assert job.step(1, [(0, p.RollCallAnswer()), (0, ended(9)), (1, p.RollCallAnswer())]) == []
    assert job.step(1.5) == to_all(p.Terminate(119.5, has_failed=True))
    assert job.verdict().causes == (
        p.Cause("task-failed", 7, "exited with 7", 1, "host1", "words"),
    )
    job.step(2, [(2, ended(0, ours=True))])
    assert job.verdict().fates == (("ended by rankguard", [0, 2]), ("failed", [1]))


def test_an_echo_waits_for_the_real_failure():
    job = running(serve=False)
    assert job.step(1, [(0, ended(1, by_peer=True))]) == [] and job.deadline == 2
    job.step(1.5, [(1, ended(3)), (2, ended(137)), *PRESENT])
    assert [(code, rank) for _, code, rank, _ in causes(job)] == [(137, 2), (3, 1)]
    assert job.verdict().fates[0] == ("lost a connection to a failed rank", [0])


def test_an_echo_with_no_cause_is_the_cause():
    job = running(serve=False)
    job.step(1, [(0, ended(1, by_peer=True))])
    assert job.step(2) == to_all(p.RollCall()) and job.step(2, PRESENT) == to_all(
        p.Terminate(119, has_failed=True)
    )
    assert causes(job) == [("task-failed", 1, 0, "exited with 1")]


def test_an_inner_launchers_rank_is_named():
    job = running(1, serve=False)
    job.step(1, [(0, ended(1, inner_rank=5))])
    assert (first(job).rank, first(job).host) == (5, "host0")


def test_mpi_abort_with_0_is_a_success():
    job = running(serve=False)
    said = p.Say("rank 2 called MPI_Abort with 0, so the job ends")
    assert job.step(1, [(2, p.AbortedWithZero())]) == to_all(
        said, p.Terminate(120, has_succeeded=True)
    )
    assert not kinds(job)


def test_stragglers():
    job = running(serve=False, straggler_timeout=10)
    job.step(1, [(0, ended(0))]), job.step(5, [(2, p.NoticeHeeded())])
    assert job.deadline == 11 and job.step(11) == to_all(
        p.Terminate(120, stalled=True, has_failed=True)
    )
    assert causes(job) == [("stall", 123, 1, "ranks 1-2 still ran 10 s after another had finished")]
    assert "--straggler-timeout" in first(job).hint and job.verdict().fates[0] == ("exited 0", [0])
    job = running(serve=False, straggler_timeout=10)
    job.step(
        1, [(0, ended(0)), (0, p.Noticed("asked")), (1, ended(0)), *from_all(p.StepFrozen(1, True))]
    )
    assert job.deadline == inf


# Hints


def hinted(hint, **settings):
    job = running(serve=False, **settings)
    job.step(1, [(1, hint), *HINT_PRESENT])
    return job


def test_a_failing_rank_is_held_until_it_is_known_to_be_first():
    job = running(serve=False)
    assert job.step(1, [(1, RAISES)]) == to_all(p.RollCall(for_hint=True), p.Watch(True))
    assert job.deadline == 1.5 and job.step(1, [(2, RAISES), *HINT_PRESENT[:2]]) == []
    assert job.step(1.5) == to_all(p.Release())
    said = p.Say("ranks 1-2 failed, and has yet to exit; waiting up to 2 min (--stop-timeout)")
    assert job.deadline == 11 and job.step(11) == to_all(said) and job.deadline == 121
    assert job.step(20, [(0, ended(137)), *PRESENT])[-1] == (HUB, p.Terminate(101, has_failed=True))
    assert [cause.rank for cause in job.verdict().causes] == [1, 0, 2] and first(
        job
    ).detail == "trace"


def test_a_rank_that_died_before_the_hint_is_first():
    job = running(serve=False)
    job.step(1, [(1, RAISES), (0, ended(3)), *HINT_PRESENT, *PRESENT])
    assert [cause.rank for cause in job.verdict().causes] == [0, 1]


def test_a_later_hint_is_released_at_once():
    assert hinted(RAISES).step(2, [(2, RAISES)]) == [(2, p.Release())]
    assert running(serve=False).step(1, [(1, GUESSED)])[0] == (1, p.Release())


@pytest.mark.parametrize(
    ("hint", "waits", "ends_at"),
    [
        (RAISES, [IN_MPI, AT_BARRIER, IDLE], 20.2),
        (RAISES, [IN_MPI, IN_MPI, IN_MPI], 23),
        (RAISES, [IN_MPI, AT_BARRIER, UNSEEN], 121),
        (RAISES, [IN_MPI, IDLE, IN_MPI], 121),
        (RAISES, [IN_MPI, AT_BARRIER, p.Waiting("")], 121),
        (RAISES, [AT_BARRIER] * 3, 121),
        (WRAPPED, [IN_MPI, AT_BARRIER, IN_MPI], 30),
        (WRAPPED, [IN_MPI, IN_MPI, IN_MPI], 30),
        (WRAPPED, [IN_MPI, AT_BARRIER, IDLE], 121),
        (WRAPPED, [IN_MPI, AT_BARRIER, p.Waiting("")], inf),
        (WRAPPED, [IN_MPI, p.Waiting(""), IN_MPI], 121),
        (GUESSED, [IN_MPI, AT_BARRIER, IN_MPI], 30),
        (GUESSED, [IN_MPI, AT_BARRIER, IDLE], inf),
        (GUESSED, [IN_MPI, IN_MPI, IN_MPI], inf),
    ],
)
def test_a_hint_ends_the_job_only_with_a_fact(hint, waits, ends_at):
    job = hinted(hint)
    job.step(20, list(enumerate(waits)))
    assert job.deadline == ends_at and not kinds(job)
    if ends_at < inf:
        job.step(ends_at), job.step(ends_at, PRESENT)
        assert causes(job) == [("task-failed", 1, 1, "raised")] and job.is_ending


def test_only_a_rank_that_works_restarts_the_wait():
    job = hinted(WRAPPED)
    job.step(20, [(0, IN_MPI), (1, AT_BARRIER), (2, IN_MPI)]), job.step(21, [(0, AT_BARRIER)])
    assert job.deadline == 30
    job.step(22, [(0, p.Waiting("")), (0, IN_MPI)])
    assert job.deadline == 32
    job.step(24, [(0, ended(0))])
    assert job.deadline == 34


@pytest.mark.parametrize(("at", "blamed"), [(3.9, [1, 0]), (4, [0])])
def test_a_failure_that_a_wrapper_outlived_is_soon_forgotten(at, blamed):
    job = hinted(WRAPPED)
    assert job.step(2, [(1, p.WrapperWentOn())]) == to_all(p.Watch(False)) and job.deadline == inf
    job.step(at, [(0, ended(3)), *PRESENT])
    assert [cause.rank for cause in job.verdict().causes] == blamed


@pytest.mark.parametrize("hint", [RAISES, WRAPPED])
def test_a_hint_is_taken_back_by_an_exit_with_0(hint):
    job = hinted(hint)
    job.step(2, [(1, ended(0)), (1, hint), (0, ended(0)), (2, ended(0))])
    assert job.is_ending and not kinds(job)


@pytest.mark.parametrize("later", [TERM, p.Lost("died")])
@pytest.mark.parametrize(("hint", "count"), [(RAISES, 2), (WRAPPED, 1)])
def test_a_certain_failure_comes_before_a_later_cause(later, hint, count):
    job = hinted(hint)
    job.step(2, [(2, later)])
    assert (kinds(job)[0] == "task-failed") == (count == 2)


def test_no_word_about_another_program_takes_back_the_commands_failure():
    job = hinted(RAISES)
    job.step(2, [(1, WRAPPED), (1, p.WrapperWentOn())]), job.step(11)
    assert job.deadline == 121


def test_a_rank_that_left_without_finalize():
    job = running(serve=False)
    assert job.step(1, [(1, ended(0, unfinalized=True))]) == to_all(p.Watch(True))
    job.step(2, [(2, ended(0, unfinalized=True))])
    assert job.deadline == inf and job.step(3, [(0, IDLE)]) == [] and job.deadline == 61
    job.step(61)
    message = "exited 0 without MPI_Finalize, and the other ranks went on waiting"
    assert causes(job) == [("task-failed", 1, 1, message)]


@pytest.mark.parametrize(("other", "who"), [(IDLE, "rank 0 waits"), (AT_BARRIER, "ranks 0,2 wait")])
def test_a_rank_that_left_without_init(other, who):
    job = running(serve=False)
    assert job.step(1, [(1, ended(0, absent=True))]) == []
    assert job.step(2, [(0, p.EnteredMpiInit())]) == to_all(p.Watch(True))
    assert job.step(2, [(0, UNSEEN), (2, IDLE)]) == [] and job.deadline == inf
    job.step(3, [(0, IN_MPI), (2, other)]), job.step(6)
    message = f"has left without calling MPI_Init, and {who} for it in MPI_Init"
    assert causes(job) == [("task-failed", 1, 1, message)]


def test_all_are_on_their_way_out_once_a_failed_rank_has_finalized():
    job = running(serve=False)
    assert job.step(1, [(1, ended(7, finalized=True)), *PRESENT])[1] == (
        HUB,
        p.Terminate(120, True, has_failed=True),
    )
    job = running(serve=False)
    assert job.step(1, [(1, ended(0, finalized=True)), (0, PROBE)]) == to_all(
        p.Terminate(120, has_failed=True)
    )


# A served job


def test_the_task_drains_and_the_servers_stop():
    job, hint = (
        running(),
        p.Say("the task never connected. To run the command on every rank, drop --serve"),
    )
    assert (
        job.step(1, [(0, ended(0, "task"))]) == [(HUB, hint), (0, p.Drain())] and job.deadline == 61
    )
    assert job.step(2, [(0, p.Idle())]) == [(0, p.StopServers())] and job.deadline == 121
    assert job.step(3, from_all(ended(0))) == [] and stage(job) == "Stopping"
    assert job.step(3, [(0, ended(9, "helper"))]) == to_all(p.Terminate(118)) and not kinds(job)
    assert running(1).step(1, [(0, ended(0, "task"))]) == [(0, p.Drain())]


def test_batches_have_their_grace_from_when_the_servers_are_ready():
    job = starting()
    job.step(1, [(0, p.Connected()), (0, ended(0, "task"))]), job.step(10, from_all(p.Ready()))
    assert job.deadline == 70 and job.step(70) == to_all(p.Terminate(51, has_failed=True))
    assert causes(job) == [("deadline", 124, None, "the task's batches still ran after 60 s")]


def test_a_helper_of_the_users_runs_beside_the_drain():
    job = running(stop_helper=["x"])
    assert job.step(1, [(0, p.Connected()), (0, ended(0, "task"))]) == [
        (0, p.Drain()),
        (0, p.StopServers()),
    ]
    assert job.deadline == 61 and job.step(2, [(0, p.Idle())]) == [] and job.deadline == 121
    job.step(3, [(0, ended(9, "helper"))])
    assert causes(job) == [("stop-failed", 9, 0, "the stop helper exited with 9")]
    assert running(leader=["x"]).step(1, [(0, ended(0, "task"))]) == [(0, p.StopServers())]


@pytest.mark.parametrize(
    ("make", "events", "holdout"),
    [
        (running, [(0, ended(1, "task", gone=False))], "the task had not exited"),
        (starting, [(0, ended(0, "task"))], "ranks 0-2 did not finish MPI_Init"),
        (
            running,
            [(0, ended(0, "task")), (0, p.Idle()), (1, ended(0))],
            "the servers on ranks 0,2 had not stopped",
        ),
        (
            running,
            [(0, ended(0, "task")), (0, p.Idle()), *from_all(ended(0))],
            "the stop helper had not exited",
        ),
    ],
)
def test_who_held_up_the_shutdown(make, events, holdout):
    job = make()
    job.step(1, events)
    assert job.deadline == 121 and job.step(130) == to_all(p.Terminate(0, has_failed=True))
    assert causes(job)[-1] == ("deadline", 124, None, f"{holdout} after 2 min")


@pytest.mark.parametrize(("settings", "until"), [({}, 61), ({"server": "trtllm"}, 3)])
def test_the_task_has_time_to_react_to_a_ranks_death(settings, until):
    job = running(**settings)
    told = (0, p.LoseWorld("rank 1 (host1): exited with 0 before it was asked to stop"))
    assert job.step(1, [(1, ended(0)), *PRESENT]) == [(HUB, p.RollCall()), told]
    assert job.step(2, [(0, ended(1, by_peer=True)), (2, ended(9))]) == [] and job.deadline == until
    job.step(until)
    assert [c[:3] for c in causes(job)] == [("rank-died", 1, 1), ("rank-died", 9, 2)]


@pytest.mark.parametrize("gone", [True, False])
@pytest.mark.parametrize(("status", "code", "count"), [(1, 137, 1), (7, 7, 2)])
def test_the_tasks_status_after_a_ranks_death(status, code, count, gone):
    job = running()
    job.step(1, [(0, p.Connected()), (1, ended(137)), *PRESENT])
    assert job.step(2, [(0, ended(status, "task", gone=gone))]) == to_all(
        p.Terminate(119, has_failed=True)
    )
    assert (job.verdict().code, len(kinds(job))) == (code, count)
    assert causes(job)[1:] in ([], [("task-failed", 7, 0, "the task exited with 7")])


@pytest.mark.parametrize(
    ("facts", "hint"),
    [
        (
            [p.BatchSeen("1.1")],
            "The other ranks did not finish the batch. They may have waited for this rank.",
        ),
        ([p.BatchDrained("1.1")], "The task never looked at its result."),
    ],
)
def test_a_failed_batch_has_the_grace_to_drain_and_be_seen(facts, hint):
    job = running()
    assert job.step(1, [(2, BATCH), (1, BATCH)]) == [
        (0, p.FailBatch("1.1", 2, "host2", TRACEBACK, True))
    ]
    assert job.step(2, [(0, fact) for fact in facts]) == [] and job.deadline == 61
    job.step(61)
    cause = p.Cause(
        "batch-failed", 1, "a batch raised ValueError: bad", 2, "host2", TRACEBACK, hint
    )
    assert job.verdict().causes == (cause,) and job.is_ending


def test_a_batchs_error_that_ends_the_task_is_the_cause():
    job = running()
    failure = p.BatchFailed("1.1", "one\nlast", False, rank=1)
    job.step(1, [(0, failure), (0, p.BatchDrained("1.1")), (0, p.BatchSeen("1.1"))])
    job.step(2, [(0, ended(1, "task", batch="1.1"))])
    assert causes(job) == [("batch-failed", 1, 1, "a batch raised last")]
    assert first(job).hint == "The task did not catch the BatchError."


def test_a_batch_that_fails_after_a_failed_task_ends_the_job_at_once():
    job = running()
    job.step(1, [(0, ended(3, "task"))])
    assert job.step(2, [(1, BATCH)])[1] == (HUB, p.Terminate(119, has_failed=True))
    assert kinds(job) == ["task-failed", "batch-failed"]


def test_a_batch_that_failed_well_before_a_death_comes_first():
    job = running()
    job.step(1, [(1, BATCH)]), job.step(2.5, [(2, ended(9)), *PRESENT])
    assert kinds(job) == ["batch-failed", "rank-died"]


# Signals and notices


@pytest.mark.parametrize(
    ("arrivals", "times"),
    [
        ([(1, 0), (1, 1), (1.5, 2), (1.5, HUB)], 1),
        ([(1, 0), (1, 1), (1, 0), (1, 1)], 2),
        ([(1, HUB), (1.1, HUB), (1.2, HUB)], 3),
        ([(1, 0), (10, 1)], 2),
    ],
)
def test_a_signal_is_passed_on_as_often_as_any_one_of_us_got_it(arrivals, times):
    job = running(serve=False)
    orders = [order for at, rank in arrivals for _, order in job.step(at, [(rank, TERM)])]
    assert orders.count(p.Deliver(15)) == times


def test_a_signal_begins_a_save_and_the_first_is_the_cause():
    job = running(serve=False)
    said = p.Say("interrupted; the job is ending. A second Ctrl-C kills it at once.")
    assert job.step(1, [(1, INT), (2, TERM)]) == to_all(
        said, p.FreezeStep(), p.Deliver(2), p.Deliver(15)
    )
    assert (
        job.step(1, from_all(p.StepFrozen(None, False))) == to_all(p.StopAt(None))
        and job.deadline == 601
    )
    assert job.step(2, [(0, ended(130)), (1, ended(1, by_peer=True))]) == []
    assert causes(job) == [("signal", 130, 1, "received SIGINT")]
    assert job.step(601) == to_all(p.Terminate(120))
    assert causes(job)[1] == ("deadline", 124, None, "the command had not exited after 10 min")
    assert job.step(602, to_all(SECOND_INT)) == to_all(p.Kill())


@pytest.mark.parametrize("make", [joining, running])
def test_stop_with_kill(make):
    job = make()
    assert job.step(1, to_all(p.Signalled(9, again=True))) == to_all(p.Terminate(120), p.Kill())
    assert causes(job) == [("signal", 137, None, "received SIGKILL")]


def test_a_signal_after_a_failure_starts_no_save():
    job = running(serve=False)
    assert job.step(1, [(1, ended(7)), (0, TERM)])[1:] == to_all(p.Terminate(120, has_failed=True))
    assert kinds(job) == ["task-failed"]
    job = running()
    job.step(1, [(0, ended(0, "task")), (0, TERM), (0, TERM), *from_all(p.StepFrozen(1, True))])
    assert (stage(job), job.deadline, kinds(job)) == ("Draining", 61, ["signal"])


@pytest.mark.parametrize("each", [True, False])
@pytest.mark.parametrize(
    "trouble",
    [
        [(1, ended(7)), *PRESENT],
        [(1, p.Lost("died"))],
        [(HUB, p.Lost("died"))],
        [(1, RAISES)],
        [(1, BATCH)],
    ],
)
def test_nothing_shortens_a_save(each, trouble):
    job = starting(serve=not each)
    job.step(1, [(0, TERM), *trouble]), job.step(600)
    assert stage(job) == "Saving" and len(kinds(job)) == 2 and job.deadline == 601


def test_a_save_restarts_the_stall_clock_unless_the_stall_came_first():
    job = running(serve=False, stall_timeout=1000)
    job.step(900, to_all(TERM)), job.step(1499)
    assert (stage(job), kinds(job)) == ("Saving", ["signal"])
    job = running(serve=False, stall_timeout=10)
    assert job.step(11, to_all(TERM)) == to_all(p.Diagnose()) and kinds(job) == ["stall"]


def test_the_agreement_has_a_deadline_and_a_notice_that_nobody_hears_is_told():
    job = running(serve=False, checkpoint_timeout=8)
    assert job.step(1, [(0, p.Noticed("USR1 came", 10))]) == to_all(p.Relay(10), p.FreezeStep())
    assert (
        job.step(
            2,
            [(1, p.Noticed("again", 10)), (0, p.StepFrozen(4, False)), (1, p.StepFrozen(3, False))],
        )
        == []
    )
    words = "stop notice (USR1 came), but the program has not called should_stop() so far. If it"
    words += " saves on a signal, name that in --notice-signal."
    words += " To end it, use `rankguard stop --now`"
    assert job.deadline == 3 and job.step(3) == to_all(p.StopAt(5), p.Say(words))
    assert job.step(3.5, [(2, p.StepFrozen(9, True)), (1, p.Noticed("again", 10))]) == to_all(
        p.Relay(10)
    )
    assert job.step(4, to_all(p.Relay(28, False))) == to_all(p.Relay(28, False))


def test_only_a_notice_that_was_heeded_is_a_cause():
    job = running(serve=False, early_exit_code=3, notice_signal=12)
    assert (
        job.step(1, [(0, p.Noticed("asked"))]) == to_all(p.Relay(12), p.FreezeStep())
        and job.deadline == 6
    )
    assert job.step(4, [(1, p.Noticed("its own count"))]) == [] and not kinds(job)
    assert job.step(4, [(HUB, p.Noticed("stop")), (0, p.NoticeHeeded())]) == to_all(p.Relay(12))
    assert causes(job) == [("notice", 3, None, "left early because asked")]


# Losses, stalls and the end


@pytest.mark.parametrize("silent", [True, False])
def test_a_lost_supervisor(silent):
    job = running()
    orders = job.step(1, [(2, p.Lost("gone", silent))])
    assert orders == [
        (0, p.LoseWorld("rank 2 (host2): gone")),
        (HUB, p.Terminate(120, has_failed=True)),
    ]
    job.step(1, [(0, ended(1, "task")), *from_all(p.CleanedUp([]), 2)])
    assert (
        job.is_done and causes(job) == [("node-lost", 122, 2, "gone")] and job.verdict().code == 122
    )
    assert ("--peer-timeout" in first(job).hint) == silent and job.verdict().fates[1] == (
        "lost",
        [2],
    )


@pytest.mark.parametrize(("grace", "due"), [(5, 1.5), (0.2, 1.1)])
def test_the_loss_of_the_launcher_waits_for_a_signal_that_explains_it(grace, due):
    job, loss = running(term_grace=grace), to_all(p.LauncherExited("srun", 9))
    assert (
        job.step(1, loss) == []
        and job.deadline == due
        and job.step(due) == to_all(p.Terminate(120, has_failed=True))
    )
    assert causes(job) == [("node-lost", 122, None, "srun exited with 9 while the job ran")]
    job = running()
    job.step(1, loss), job.step(1.1, [(0, TERM)]), job.step(100)
    assert (stage(job), kinds(job)) == ("Saving", ["signal"])


def test_a_rank_that_aborts_for_a_lost_peer_does_not_choose_the_code():
    job = running(serve=False)
    job.step(1, [(0, ended(14)), (2, p.Lost("killed", reachable=True))])
    assert (kinds(job), job.verdict().code) == (["node-lost", "task-failed"], 122)


def test_a_batch_that_waits_for_the_servers_to_start_is_no_stall():
    job = starting(stall_timeout=10)
    job.step(1, [(0, p.Progress(False, busy=True))]), job.step(100)
    job.step(100, from_all(p.Ready()))
    assert not job.findings.causes and job.deadline == 110.4


def test_a_stall_is_diagnosed_before_the_job_ends():
    job = running(serve=False, stall_timeout=10)
    assert job.deadline == 10.4 and job.step(10.4) == to_all(p.Diagnose()) and job.deadline == 15.9
    assert job.step(11, to_all(p.Diagnosed(2, "why", "stack"))) == to_all(
        p.Terminate(120, stalled=True, has_failed=True)
    )
    hint = "If it was only slow, raise --stall-timeout or print more often."
    assert first(job) == p.Cause(
        "stall", 123, "no progress for 10 s, judging by output; why", 2, "host2", "stack", hint
    )
    job = running(serve=False, stall_timeout=10, stall_action="warn")
    assert job.step(11, to_all(p.Diagnosed(2, "", "stack", purpose=p.WARNING)))[1] == (
        HUB,
        p.Say("no progress for 10 s, judging by output. The job goes on.\nstack"),
    )


def test_only_the_leader_says_whether_a_served_job_is_busy():
    job = running(stall_timeout=1000)
    assert job.step(1, [(1, p.Progress(True, True))]) == [] and job.deadline == inf
    job.step(2, [(0, p.Progress(False, True))]), job.step(2000, [(1, p.Progress(True, False))])
    assert job.deadline == 3005 and not kinds(job)
    phases = [(0, p.Phases(["a"], limit)) for limit in (9, 9, 20, None, 1)]
    assert (
        job.step(2000, phases) == to_all(p.Phases([], 9), p.Phases([], 1))
        and job.deadline == 2001.1
    )


def test_only_a_rank_that_asks_gets_time_to_end():
    job = running(serve=False)
    job.step(1, [(0, PROBE), (0, p.CleanedUp([], in_doubt=("a",))), (1, p.NeedsTime())])
    assert job.deadline == 6.7 and job.step(6.7) == [] and job.deadline == 126.7
    assert job.verdict().left == ("the processes of rank 2, whose host did not answer",)
    assert run_out(job) == 126.7 and job.verdict().fates[1] == ("did not answer", [1, 2])
    assert job.verdict().in_doubt == ("a on host0",)


def test_lost_output_fails_only_a_job_that_had_succeeded():
    job = running(2, serve=False)
    job.step(1, [*from_all(ended(0), 2), *from_all(p.CleanedUp([], output_lost=True), 2)])
    assert causes(job) == [
        ("deadline", 124, 0, "its output had not been read by the shutdown deadline")
    ]
    assert "--stop-timeout" in first(job).hint


def test_why_a_rank_stands_out():
    def facts(*stacks, **odd):
        usual = {"running": True, "stopped": False, "beats": 5}
        return {
            r: usual | {"stack": stack} | (odd if r == 1 else {}) for r, stack in enumerate(stacks)
        }

    def found(*stacks, **odd):
        return tuple(diagnose(facts(*stacks, **odd)).values()[:3])

    assert found("a", "b", stopped=True, beats=9) == (1, "rank 1 is stopped", "b")
    assert diagnose(facts("a", "a", beats=1)).why == "rank 1 has the fewest heartbeats"
    assert found("a", "b", "a") == (
        None,
        "rankguard cannot tell which rank is at fault",
        "rank 1, b\nranks 0,2, a",
    )
    assert found("a", "b", running=False) == (0, "", "a")
    assert found("a", "a") == (None, "rankguard cannot tell which rank is at fault", "ranks 0-1, a")
    assert found("", "") == found() == (None, "", "")
    assert grouped(facts("a\n\nx\n\nz", "b", "a\n\ny")) == [
        ([1], "b"),
        ([0, 2], "a\n\nx\n\nz"),
    ]


def test_a_server_that_loses_its_connection_to_a_dead_one_has_not_failed():
    job = running()
    job.step(1, [(0, ended(9)), *from_all(p.RollCallAnswer())])
    job.step(2, [(1, ended(1, by_peer=True, gone=False)), (2, ended(5))])
    fates = dict(job.verdict().fates)
    assert (fates["failed"], fates["lost a connection to a failed rank"]) == ([0, 2], [1])


def test_the_hint_for_an_executors_call_does_not_speak_of_batch_error():
    job, name = running(), "1.-1"
    facts = p.BatchFailed(name, TRACEBACK, False, 2), p.BatchDrained(name), p.BatchSeen(name)
    job.step(1, [(0, event) for event in (*facts, ended(1, "task", batch=name))])
    run_out(job, 1)
    assert first(job).hint.startswith("The task did not catch this error.")
