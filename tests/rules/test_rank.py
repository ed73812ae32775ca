"""A supervisor's rules, above all once the hub is lost."""

from math import inf

import pytest
from story import INT, SECOND_INT, TERM, ended, stage

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HERE, HUB
from rankguard_launcher.rules.rank import stages
from rankguard_launcher.rules.rank.moves import if_agent_dies
from rankguard_launcher.rules.rank.rank import Rank

GUARD_KILLED = p.Lost("killed", reachable=True)


def welcome(in_front=True, **settings):
    return p.Welcome({"settings": settings, "in_front": in_front, "host": "h0"})


def running(host=0, deputy=True, has_hub=False, **settings):
    rank = Rank(has_hub, 0)
    orders = welcome(**settings), p.Start(0, 1, host, 2, deputy, 0)
    assert rank.step(0, hub(*orders)) == here(*orders)
    return rank


def hub(*messages):
    return [(HUB, message) for message in messages]


def here(*messages):
    return [(HERE, message) for message in messages]


def end_of(rank):
    rank.step(rank.now, here(p.CleanedUp([])))
    assert rank.deadline == inf
    return rank.stage.end


def test_a_clean_job():
    rank = running()
    assert rank.step(1, hub(p.Ping(), p.RollCall())) == hub(p.Ping()) + here(p.RollCall())
    assert rank.step(1, here(p.Ready(), ended(0))) == hub(p.Ready(), ended(0))
    assert rank.step(2, hub(p.Terminate(), p.Watch(True))) == here(p.Terminate())
    assert rank.step(2, here(p.CleanedUp([]))) == hub(p.CleanedUp([])) and stage(rank) == "Clean"
    assert rank.step(3, hub(p.Exit(7))) == [] and rank.stage == stages.Done(stages.End(7))


def test_a_signal_before_the_welcome_is_kept():
    rank = Rank(False, 5)
    assert rank.step(6, here(TERM)) == [] and rank.deadline == 65
    assert rank.step(7, hub(welcome())) == here(welcome()) + hub(TERM)
    assert rank.step(20) == [] and stage(rank) == "Admitted"


def test_a_rank_that_is_never_welcomed_gives_up():
    rank = Rank(False, 0)
    assert rank.step(60) == here(p.Say("the job ended before this rank had joined it"))
    assert rank.stage.end == stages.End(122)


def test_a_rank_that_is_dismissed_early_clears_first():
    rank = running()
    assert rank.step(1, hub(p.Exit(3))) == here(p.Terminate(stalled=True))
    assert stage(rank) == "CleaningAlone" and end_of(rank) == stages.End(3)


@pytest.mark.parametrize(
    ("in_front", "loss", "how", "patience"),
    [
        (True, hub(p.HangUp()), "the rankguard command died", 120),
        (False, hub(p.HangUp()), "the rankguard of rank 0 died", 120),
        (True, [], "no answer from the rankguard command for 2 min", 0),
    ],
)
def test_a_rank_ends_itself_when_the_hub_is_lost(in_front, loss, how, patience):
    rank = running(in_front=in_front)
    rank.step(10, hub(p.Ping()))
    assert rank.deadline == 10 + 120 + 3 * 5
    orders = rank.step(11 if loss else rank.deadline, loss)
    assert orders == here(p.HangUp(), p.LoseWorld(how), p.Terminate(patience))
    cause = p.Cause("node-lost", 122, how, None if in_front else 0, "h0")
    assert rank.deadline == inf and end_of(rank) == stages.End(122, cause, not loss)


@pytest.mark.parametrize("deputy", [False, True])
def test_nobody_finishes_the_record_for_an_agents_death(deputy):
    assert if_agent_dies(running(deputy=deputy)) == stages.IfAgentDies(-inf, stages.End(122), 5)


def test_unless_the_hub_dies_with_that_agent():
    end = if_agent_dies(running(has_hub=True)).end
    assert (end.code, end.cause.kind) == (122, "node-lost")


def test_a_save_keeps_its_time_if_the_agent_dies_and_the_launcher_hears_no_code():
    rank = running(checkpoint_timeout=50)
    rank.step(1, hub(p.Deliver(15)))
    assert if_agent_dies(rank) == stages.IfAgentDies(51, stages.End(143, is_withheld=True), 5)


def test_the_verdict_so_far_outlasts_the_hub():
    rank, cause = running(), p.Cause("task-failed", 1, "raised", 2)
    rank.step(1, hub(p.VerdictSoFar(cause.values(), 7)))
    rank.step(9, hub(p.Terminate(50)))
    assert rank.deadline == 9 + 5 + 5
    how = "no answer from the rankguard command for 2 min"
    assert rank.step(19) == here(p.HangUp(), p.LoseWorld(how))
    assert end_of(rank) == stages.End(7, cause, True)


def test_a_clean_rank_leaves_with_the_hub():
    rank = running(deputy=False)
    rank.step(1, hub(p.Terminate()) + here(p.CleanedUp([])) + hub(p.HangUp()))
    assert rank.stage == stages.Done(stages.End(122))


@pytest.mark.parametrize("last", [here(ended(0)), []])
def test_a_save_goes_on_without_the_hub_to_its_end_or_its_timeout(last):
    rank = running()
    assert rank.step(1, hub(p.Deliver(2), p.Deliver(15))) == here(p.Deliver(2), p.Deliver(15))
    assert rank.step(2, hub(p.HangUp())) == here(p.HangUp(), p.StopAt(None))
    assert rank.step(3, here(ended(1, gone=False), TERM)) == here(p.Deliver(15))
    assert rank.deadline == 601
    assert rank.step(4 if last else 601, last) == here(p.Terminate(120))
    assert end_of(rank) == stages.End(130, p.Cause("signal", 130, "received SIGINT"), False, True)


@pytest.mark.parametrize(("lost_at", "becomes"), [(2, "SavingAlone"), (602, "CleaningAlone")])
def test_a_save_after_a_notice_goes_on_without_the_hub(lost_at, becomes):
    rank = running(peer_timeout=inf)
    rank.step(1, hub(p.Relay(10)) + here(p.NoticeHeeded()))
    rank.step(lost_at, hub(p.HangUp()))
    assert stage(rank) == becomes


@pytest.mark.parametrize(
    ("host", "in_front", "gone", "becomes"),
    [
        (0, False, [], "SavingAlone"),
        (0, True, [ended(0, "task")], "CleaningAlone"),
        (0, True, [ended(1, "task", gone=False)], "SavingAlone"),
        (1, True, [], "SavingAlone"),
        (1, True, [ended(1)], "CleaningAlone"),
        (1, False, [], "CleaningAlone"),
        (0, True, [p.Failed("setup-failed", 127, "no")], "CleaningAlone"),
        (0, True, [p.Failed("probe-failed", 122, "ill")], "SavingAlone"),
    ],
)
def test_a_served_rank_stays_only_while_the_task_may_need_it(host, in_front, gone, becomes):
    rank = running(host, serve=True, in_front=in_front)
    rank.step(1, hub(p.Deliver(15)) + here(*gone) + hub(p.HangUp()))
    assert stage(rank) == becomes


def test_a_signal_that_the_hub_has_not_answered_is_passed_on_all_the_same():
    rank = running()
    assert rank.step(1, here(INT)) == hub(INT) and rank.step(2, here(TERM)) == hub(TERM)
    assert rank.deadline == 9 and rank.step(9) == here(p.Deliver(2), p.StopAt(None))
    assert rank.deadline == 135
    rank = running()
    rank.step(1, here(TERM))
    assert rank.step(2, hub(p.HangUp())) == here(p.HangUp(), p.Deliver(15), p.StopAt(None))
    assert rank.stage.until == 602


def test_a_rank_is_not_frozen_for_ever():
    rank = running(has_hub=True)
    assert rank.step(1, hub(p.FreezeStep())) == here(p.FreezeStep()) and rank.deadline == 9
    assert rank.step(9) == here(p.StopAt(None)) and rank.deadline == inf
    assert rank.step(10, hub(p.FreezeStep(), p.StopAt(4)))[1:] == here(p.StopAt(4))
    assert rank.deadline == inf


@pytest.mark.parametrize("insistence", [SECOND_INT, GUARD_KILLED])
def test_a_save_without_the_hub_can_be_cut_on_purpose(insistence):
    rank = running()
    rank.step(1, hub(p.Deliver(2), p.HangUp()))
    assert rank.step(2, here(insistence)) == here(p.Kill()) and end_of(rank).code == 130


def test_a_killed_guard_takes_its_rank_with_it():
    rank = running()
    assert rank.step(4, here(GUARD_KILLED)) == hub(GUARD_KILLED) + here(p.Kill())
    assert (stage(rank), rank.deadline) == ("Cleaning", 14)


def test_a_suspended_rank_wakes_for_a_signal_and_for_the_hubs_loss():
    rank, pause, resume = running(), p.Paused(True), p.Paused(False)
    assert rank.step(1, here(resume, pause, pause)) == here(pause) + hub(pause)
    assert rank.step(1, here(p.Noticed("USR1"))) == hub(p.Noticed("USR1"))
    assert rank.step(1, here(TERM)) == here(resume) + hub(resume, TERM)
    assert rank.step(1, hub(pause, p.HangUp()))[:2] == here(pause, resume)
