"""The rules for a run of attempts."""

from math import inf

import pytest
from story import PROBE, SECOND_INT, TERM, causes, ended, from_all, member, stage, to_all

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HERE, HUB
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.run import stages as s
from rankguard_launcher.rules.run.run import Run
from rankguard_launcher.rules.run.state import Form

FRONT, OWN, INSIDE = Form("login", None, "srun"), Form("m0", 3, "mpiexec"), Form("m0", 3)
GONE = to_all(p.LauncherExited("srun", 1), s.LauncherGone())
WELL_GONE = to_all(p.LauncherExited("srun", 0), s.LauncherGone())
NOTICE, CLEAN = p.Noticed("asked"), from_all(p.CleanedUp([]))
FAILURE = [(1, ended(7)), *from_all(p.RollCallAnswer())]


def step(run, now, events=()):
    return run.step(now, events)[1]


def acts(run, now, events=()):
    return [order for rank, order in step(run, now, events) if rank == HERE]


def running(form=FRONT, **settings):
    run = Run(Settings(**settings), form, 0)
    assert acts(run, 0, to_all(s.Prepared())) == [s.BeginAttempt()]
    step(run, 0, [*(member(rank, 3) for rank in range(3)), *from_all(p.Ready())])
    return run


def failed(form=FRONT, **settings):
    run = running(form, **settings)
    step(run, 1, FAILURE + CLEAN)
    return run


def test_in_front_the_ranks_are_dismissed_and_swept_before_the_record():
    run = running()
    assert step(run, 1, from_all(ended(0)) + CLEAN)[-1] == (HUB, p.Exit(0))
    assert acts(run, 2, WELL_GONE) == [s.Sweep(True, 0.4)]
    assert acts(run, 2, to_all(s.Swept([]))) == [s.Record(run.attempt.verdict())]
    assert step(run, 3, to_all(s.Recorded())) == []
    assert (run.stage, run.deadline) == (s.Done(0), inf)


def test_inside_the_record_comes_first_and_the_hub_beats_meanwhile():
    run = failed(INSIDE)
    assert (stage(run), run.deadline) == ("Recording", 2) and step(run, 2) == to_all(p.Ping())
    assert step(run, 2.5, to_all(s.Recorded())) == to_all(p.Exit(7)) and run.stage == s.Done(7)


@pytest.mark.parametrize(("form", "code"), [(FRONT, 7), (OWN, 0)])
def test_each_new_finding_is_shared_once_and_our_own_launcher_sees_no_code(form, code):
    run, cause = running(form), p.Cause("task-failed", 7, "exited with 7", 1, "host1")
    failure = [(1, ended(7, detail="last words")), *from_all(p.RollCallAnswer())]
    _, _, (_, note), so_far = step(run, 1, failure)
    assert note.verdict.causes == (cause.replace(detail="last words"),)
    assert so_far == (HUB, p.VerdictSoFar(cause.values(), 7))
    assert [type(order) for _, order in step(run, 1, [(2, PROBE)])] == [s.RecordCauses]
    assert step(run, 1, CLEAN) == to_all(p.Exit(code))


@pytest.mark.parametrize(("joined", "due"), [(0, 1.2), (1, 6)])
def test_a_signal_during_the_start_leaves_the_launcher_time_for_ranks_on_their_way(joined, due):
    run = Run(Settings(peer_timeout=inf), FRONT, 0)
    step(run, 0, to_all(s.Prepared()))
    step(run, 1, [*[member(0, 3)] * joined, (HUB, TERM), *CLEAN[:joined]])
    assert run.deadline == due and acts(run, due) == [s.Sweep(False, 3)]


def test_restarts_are_counted():
    run = failed(max_restarts=1)
    ending = s.EndAttempt(
        run.attempt.verdict(), s.AttemptSummary(1, ["host0", "host1", "host2"], [], (), "")
    )
    step(run, 2, GONE)
    assert acts(run, 2, to_all(s.Swept([]))) == [ending, s.BeginAttempt()]
    assert run.attempt.deadline == 302 and not run.attempt.findings.causes
    step(run, 3, [*(member(rank, 3) for rank in range(3)), *FAILURE, *CLEAN])
    step(run, 4, GONE + to_all(s.Swept([])))
    assert stage(run) == "Recording"


@pytest.mark.parametrize("stop", [TERM, NOTICE, p.Lost("killed", reachable=True)])
@pytest.mark.parametrize("when", ["Attempting", "AwaitingLauncher", "Sweeping", "Delaying"])
def test_nothing_restarts_after_a_signal_whenever_it_comes(when, stop):
    run = running(max_restarts=1)
    step(run, 1, [(2, p.Lost("silent", silent=True, alone=True))])
    for events in CLEAN, GONE, to_all(s.Swept([])), []:
        if stage(run) == when:
            step(run, 1, to_all(stop, stop))
        step(run, 1, events)
    assert (stage(run), run.restarts, run.attempt.verdict().code) == ("Recording", 0, 122)


def test_a_ranks_signal_forbids_a_restart_only_until_it_is_dismissed():
    run = failed(max_restarts=1)
    step(run, 2, [(0, TERM), *GONE, (HUB, s.Swept([]))])
    assert run.restarts == 1
    run = running(max_restarts=1)
    step(run, 1, [*FAILURE, (0, TERM), *CLEAN])
    step(run, 2, [*GONE, (HUB, s.Swept([]))])
    assert stage(run) == "Recording"


@pytest.mark.parametrize(
    ("events", "left"),
    [
        (FAILURE, ["pid 7"]),
        ([(0, p.Failed("setup-failed", 127, "no"))], []),
        (from_all(ended(0)), []),
    ],
)
def test_what_a_restart_cannot_help(events, left):
    run = running(max_restarts=1)
    step(run, 1, events + CLEAN)
    (_, record) = acts(run, 2, WELL_GONE + to_all(s.Swept(left)))
    assert record.verdict.left == tuple(left)


@pytest.mark.parametrize(("first", "until"), [([], 1 + 26), ([(1, p.NeedsTime())], 121 + 26)])
def test_a_restart_waits_for_a_rank_that_ends_itself_alone(first, until):
    run = running(max_restarts=1)
    step(run, 1, [*FAILURE, *first, (1, p.Lost("silent", silent=True, alone=True)), *CLEAN])
    assert run.deadline == 1.2 and acts(run, 1.2) == [s.Sweep(False, 0.4)]
    assert acts(run, 2, [(HUB, s.Swept([])), (0, TERM)]) == [
        s.EndAttempt(run.attempt.verdict(), run.summary())
    ]
    assert run.deadline == until and acts(run, until) == [s.BeginAttempt()]


def test_the_launcher_is_not_ended_under_a_save_whose_agent_has_died():
    run = running()
    step(run, 1, to_all(TERM))
    events = [(2, p.Lost("agent", alone=True)), (0, ended(0)), (1, ended(0)), *CLEAN]
    assert (HUB, p.Exit(0)) in step(run, 2, events)
    assert acts(run, 3, [(HUB, TERM), (0, SECOND_INT)]) == [] and run.deadline == 1 + 600 + 5
    assert acts(run, 4, to_all(SECOND_INT)) == [s.Sweep(False, 0.4)]


def test_a_job_that_is_suspended_as_it_starts_stays_so():
    run = Run(Settings(), FRONT, 0)
    step(run, 0, to_all(p.Paused(True), s.Prepared()))
    (_, start), last = step(run, 0, [member(0, 1)])
    assert isinstance(start, p.Start) and last == (HUB, p.Paused(True))


def test_a_launcher_that_has_gone_already_is_not_waited_for():
    run = running()
    step(run, 1, GONE), step(run, 2)
    assert acts(run, 2, CLEAN) == [s.Sweep(True, 0.4)]


@pytest.mark.parametrize(("form", "said"), [(FRONT, True), (OWN, False)])
@pytest.mark.parametrize(("grace", "patience"), [(1, 3), (5, 5)])
def test_a_launcher_that_lingers_after_a_failure(form, said, grace, patience):
    run = failed(form, term_grace=grace)
    assert run.deadline == 1 + patience
    step(run, 2, to_all(s.OutputBlocked()))
    assert run.deadline == 2 + patience
    step(run, 120, to_all(s.OutputBlocked()))
    assert run.deadline == pytest.approx(min(120 + patience, 121 + grace - 0.2))
    words = [p.Say("srun did not exit after its ranks, so it is being ended. Output may be lost")]
    assert acts(run, 200) == words * said + [s.Sweep(True, 0.4)] and run.attempt.verdict().code == 7


@pytest.mark.parametrize("clean", [CLEAN, []])
def test_a_launcher_that_fails_after_its_ranks_succeeded_fails_the_job(clean):
    run = running()
    step(run, 1, from_all(ended(0)) + clean)
    step(run, 2, GONE)
    message = "srun exited with 1, though every rank had succeeded"
    assert causes(run.attempt) == [("output-failed", 1, None, message)]


@pytest.mark.parametrize("sign", [s.OutputBlocked(), s.LauncherWorks()])
def test_after_a_success_a_launcher_that_works_or_has_a_slow_reader_is_waited_for(sign):
    run = running()
    step(run, 1, from_all(ended(0)) + CLEAN)
    for now in range(100, 1000, 100):
        assert acts(run, now, to_all(sign)) == []
    assert run.stage.until == 900 + 120
    step(run, 901, to_all(TERM))
    assert run.stage.until == 906


def test_a_launcher_that_lingers_after_a_success_fails_the_job():
    run = running()
    step(run, 1, from_all(ended(0)) + CLEAN)
    assert run.deadline == pytest.approx(125.8) and acts(run, 126) == [s.Sweep(True, 0.4)]
    message = "srun had not exited in time, though all ranks had"
    assert causes(run.attempt) == [("deadline", 124, None, message)]
    assert "--stop-timeout" in run.attempt.verdict().causes[0].hint


@pytest.mark.parametrize(
    ("events", "order"),
    [
        (to_all(TERM), s.Requeue(left_early=False)),
        ([(HUB, NOTICE), (0, p.NoticeHeeded())], s.Requeue(left_early=True)),
        ([(HUB, NOTICE), (HUB, TERM)], s.Requeue(left_early=False)),
        (to_all(s.StopCommand(), TERM), None),
        (FAILURE, None),
    ],
)
def test_what_is_requeued(events, order):
    run = running(INSIDE, requeue=1)
    step(run, 1, events + from_all(ended(0)) + CLEAN)
    assert acts(run, 1, to_all(s.Recorded())) == [order] * bool(order)
    assert acts(run, 1, [(0, TERM)]) == [s.RequeueNow()] * bool(order)
    step(run, 1, to_all(s.RequeueSettled()))
    assert stage(run) == "Done"


def test_a_signal_gives_the_tracker_a_moment_and_is_then_the_first_attempts():
    run = Run(Settings(), FRONT, 0)
    step(run, 1, to_all(TERM)), step(run, 2, to_all(TERM))
    assert run.stage.until == 6 and acts(run, 6)[0] == s.BeginAttempt()
    assert run.attempt.verdict().code == 143


@pytest.mark.parametrize(
    ("form", "due"), [(FRONT, 301), (FRONT.replace(may_queue=True), inf), (INSIDE, inf)]
)
def test_ranks_are_expected_only_of_a_launcher_that_cannot_queue(form, due):
    run = Run(Settings(peer_timeout=inf), form, 0)
    step(run, 1, to_all(s.Prepared()))
    assert run.deadline == due


def test_our_own_notices_count_from_rank_0s_arrival():
    run = Run(Settings(exit_after=50, exit_margin=10, peer_timeout=inf), FRONT, 0)
    step(run, 0, to_all(s.Prepared()))
    assert acts(run, 1, [member(1, 2)]) == [] and acts(run, 5, [member(0, 2)]) == [s.AskTimeLeft()]
    unknown = p.Say("--exit-margin does nothing: the time limit is unknown (why)")
    assert acts(run, 6, to_all(s.TimeLeft("why"))) == [unknown] and run.deadline == 55
    step(run, 6, to_all(s.TimeLeft(30)))
    assert run.deadline == 26 and run.step(26) == (to_all(s.Tick()), to_all(p.FreezeStep()))
    assert run.attempt.stop.notice == p.Noticed("the time limit was 10 s away (--exit-margin)")
    assert run.notices == [(55, "it had run 50 s (--exit-after)")]


def test_a_suspended_job_wakes_for_a_signal():
    run = running()
    assert step(run, 1, [(0, p.Paused(True)), (1, p.Paused(True))]) == to_all(p.Paused(True))
    assert step(run, 1, [(0, p.NoticeHeeded())]) == []
    assert step(run, 1, to_all(TERM))[0] == (HUB, p.Paused(False))


def silence(run, heard):
    """`heard` is when each rank last answers. Returns the time and the events of the first loss."""
    for now in range(5, 200, 5):
        events, orders = run.step(
            now, [(rank, p.Ping()) for rank in range(3) if now <= heard[rank]]
        )
        assert orders[0] == (HUB, p.Ping())
        if events:
            return now, events, orders
    return None


LOSS = p.Lost("no answer from its host for 2 min", silent=True, alone=True)


def test_ranks_that_fall_silent_together_are_paused_while_their_kernels_answer():
    run = running()
    run.contact.kernels_answer = True
    for now in range(5, 1000, 5):
        run.step(now)
    assert stage(run) == "Attempting" and not run.attempt.findings.causes
    run.contact.kernels_answer = False
    for now in range(1000, 1130, 5):
        run.step(now)
    assert run.attempt.findings.has("node-lost")


def test_one_silent_rank_is_lost_though_its_kernel_answers():
    run = running()
    run.contact.kernels_answer = True
    assert silence(run, [inf, 10, inf])[:2] == (135, [(1, LOSS)])


def test_a_silent_rank_is_given_up_and_not_heard_again():
    run = running()
    now, events, orders = silence(run, [inf, 10, 100])
    assert (now, events, orders[1]) == (135, [(1, LOSS)], (1, p.HangUp(is_on_purpose=True)))
    assert run.step(135, [(1, p.CleanedUp([]))])[0] == [] and run.contact.lost_in_silence
    assert silence(running(), [inf] * 3) is None


def test_the_ranks_of_a_silent_host_are_lost_together():
    run = Run(Settings(), FRONT, 0)
    step(run, 0, to_all(s.Prepared()))
    step(run, 0, [(r, p.Joined(r, 3, "host", "one")) for r in range(3)])
    assert silence(run, [60, 0, 65])[:2] == (125, [(0, LOSS), (1, LOSS)])


@pytest.mark.parametrize(("form", "heard", "who"), [(FRONT, 5, HUB), (INSIDE, inf, 0)])
def test_a_hub_that_hears_no_other_host_blames_its_own(form, heard, who):
    why = "cut off: no answer from any other host for 2 min"
    failure = p.Failed("node-lost", 122, why, "", "Check this host's network.")
    losses = [(rank, LOSS) for rank in range(who + 1, 3)]
    assert silence(running(form), [heard, 0, 5])[1] == [(who, failure), *losses]


def test_a_hub_that_is_cut_off_once_the_work_has_succeeded_does_not_fail_the_job():
    run = running()
    step(run, 1, from_all(ended(0)))
    while stage(run) == "Attempting":
        step(run, run.deadline)
    assert run.attempt.verdict().code == 0
