"""One host's command: what it does with its signals, and how it leaves the job."""

import signal
from math import inf

import pytest
from story import TERM, stage

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HERE, HUB
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.host import AllGone, AllowTime, Disconnected, Done, Host, SignalRanks

LAUNCH = p.Launch("hub's address", "nonce", "b", 2, 2, 4)
GUARD_DIED = p.Lost("rankguard itself was killed", reachable=True)
RESTARTS = {"max_restarts": 1, "nnodes": (3, 3)}


def admitted(has_hub=False, **chosen):
    host = Host(settings := Settings(**chosen), 0)
    host.connect(0, has_hub)
    host.step(0, [(HUB, p.HostAdmitted(vars(settings), "job", "a", "hub's address"))])
    return host


def launched(**chosen):
    (host := admitted(**chosen)).step(0, [(HUB, LAUNCH)])
    return host


def acts(host, now, *events, source=HERE):
    orders = host.step(now, [(source, event) for event in events])
    return [order for party, order in orders if party == HERE]


def outcome(host, now, code=None):
    """Its ranks, if it has any, exit with that code. Then its last sweep ends."""
    acts(host, now, *(() if code is None else (p.RanksExited(code), AllGone())))
    assert stage(host) == "Sweeping"
    acts(host, now, p.HostSwept())
    return host.stage


@pytest.mark.parametrize("by_slurm", [False, True])
def test_term_wakes_the_ranks_and_gives_them_time_to_save(by_slurm):
    assert acts(launched(checkpoint_timeout=77), 1, TERM.replace(by_slurm=by_slurm)) == [
        AllowTime(77),
        p.Paused(False),
        SignalRanks(signal.SIGTERM, by_slurm),
        SignalRanks(signal.SIGCONT),
    ]


@pytest.mark.parametrize(
    ("event", "order"),
    [
        (p.Relay(signal.SIGWINCH, False, True), SignalRanks(signal.SIGWINCH, by_slurm=True)),
        (p.Noticed("", signal.SIGUSR1, True), SignalRanks(signal.SIGUSR1, True, only_one=True)),
        (p.Paused(True), SignalRanks(signal.SIGTSTP, only_one=True)),
        (p.Paused(False), SignalRanks(signal.SIGCONT, only_one=True)),
    ],
)
def test_other_signals_are_passed_on_and_end_nothing(event, order):
    host = launched()
    assert acts(host, 1, event) == [order] and stage(host) == "Connected"


def test_a_notice_that_comes_before_the_launch_is_passed_on_after_it():
    host = admitted()
    assert acts(host, 1, p.Noticed("", signal.SIGUSR1)) == []
    notice = SignalRanks(signal.SIGUSR1, only_one=True)
    assert acts(host, 2, LAUNCH, source=HUB) == [AllowTime(0), LAUNCH, notice]


def test_the_death_of_the_guard_kills_this_hosts_ranks():
    host = launched()
    assert acts(host, 1, GUARD_DIED) == [p.Paused(False), SignalRanks(signal.SIGKILL), p.HangUp()]
    assert host.standing("b", "own address").is_leaving
    assert outcome(host, 2, 137) == Done(137)


def test_a_host_with_no_ranks_leaves_at_once_after_term():
    host = admitted()
    acts(host, 1, TERM)
    assert outcome(host, 1) == Done(143)


@pytest.mark.parametrize(
    ("source", "answer", "at", "looks"),
    [
        (HUB, p.HangUp(is_on_purpose=True), 1.1, False),
        (HERE, Disconnected(), 1.1, True),  # the hub had left first
        (HERE, AllGone(), 3, False),  # the hub says nothing
    ],
)
def test_a_host_with_no_ranks_that_could_be_the_last_asks_the_hub_before_it_leaves(
    source, answer, at, looks
):
    host = admitted(**RESTARTS)
    acts(host, 0, p.JobState([0, "a", 1], [["a", "b"]], [], [], {}, {}), source=HUB)
    assert (HUB, p.HostLeaving(has_ranks=False)) in host.step(1, [(HERE, TERM)])
    assert stage(host) == "Connected"
    acts(host, at, answer, source=source)
    assert outcome(host, at) == Done(143, has_lost_hub=looks)


def test_a_signal_gives_its_code_even_if_the_ranks_had_just_lost_their_hub():
    host = launched()
    acts(host, 1, Disconnected()), acts(host, 1.2, p.Signalled(signal.SIGINT))
    assert outcome(host, 2, 122) == Done(130)


@pytest.mark.parametrize(("peer_timeout", "warnings"), [(6, 0), (20, 1)])
def test_it_warns_of_a_silence_only_before_that_counts_as_a_loss(peer_timeout, warnings):
    said = acts(launched(peer_timeout=peer_timeout), 10)
    assert [type(order) for order in said] == [p.Say] * warnings


def test_after_term_it_waits_ten_seconds_for_the_jobs_code_and_then_gives_its_own():
    host = launched()
    acts(host, 1, TERM), acts(host, 2, p.RanksExited(3), AllGone())
    acts(host, 11.9)
    assert stage(host) == "Connected"
    assert outcome(host, 12) == Done(3)


@pytest.mark.parametrize(("has_hub", "hub"), [(False, "hub's address"), (True, "own address")])
def test_it_tells_others_where_the_hub_is_only_while_it_is_connected(has_hub, hub):
    host = launched(has_hub=has_hub)
    assert host.standing("b", "own address") == p.Standing("b", [], [], hub, has_hub)
    acts(host, 1, Disconnected())
    assert host.standing("b", "own address").hub is None


@pytest.mark.parametrize(("silent_for", "how"), [(1, "has died"), (100, "no longer answers")])
def test_a_hub_counts_as_dead_only_if_it_was_in_touch_until_it_hung_up(silent_for, how):
    host = launched()
    acts(host, silent_for, Disconnected())
    words = f"node-lost: a: its rankguard {how}, and the job is over for this host"
    assert outcome(host, silent_for, 122) == Done(122, words)


def test_ranks_that_have_had_the_code_0_need_no_last_word():
    host = launched()
    acts(host, 1, Disconnected())
    assert outcome(host, 1, 0) == Done(0)


@pytest.mark.parametrize(("chosen", "looks"), [({}, False), (RESTARTS, True)])
def test_a_host_that_the_hub_has_given_up_looks_for_another_if_the_job_restarts(chosen, looks):
    host = launched(**chosen)
    acts(host, 1, p.HangUp(), source=HUB)
    assert outcome(host, 2, 122).has_lost_hub == looks


@pytest.mark.parametrize(
    ("chosen", "word", "done"),
    [
        ({}, p.JobOver(0, ""), Done(0, "the job finished before this host was given any ranks")),
        ({"spare": True}, p.JobOver(0, ""), Done(0)),
        ({}, p.JobOver(7, "why"), Done(7, "why")),
        ({}, p.JobMoved("job", "new address"), Done(0, moved_to="new address")),
    ],
)
def test_the_hubs_last_word_decides(chosen, word, done):
    host = admitted(**chosen)
    sweep = p.Sweep(is_whole=True, grace=0.4, awaits_deaths=False)
    assert acts(host, 1, word, source=HUB) == [p.HangUp(), sweep]
    assert outcome(host, 1) == done


def test_a_hub_in_this_very_process_is_never_taken_to_be_silent():
    assert launched(has_hub=True).deadline == inf > launched().deadline
