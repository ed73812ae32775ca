"""Where there is one command on each host: hosts that leave, and a hub that follows another.

A hub goes on only while it has a majority of the hosts. Without one it steps down, which to its
ranks is as if it had died. ../election.py says how the hosts then choose the next.

A hub that is not at the endpoint keeps calling it, so that the endpoint's host learns of the job
when it returns.
"""

import signal
from typing import Any

from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import HUB, Message
from rankguard_launcher.rules.attempt.stages import Done
from rankguard_launcher.rules.run import moves, regrouping, restarts, stages
from rankguard_launcher.rules.run.state import State

_GATHER_WAIT = 10.0  # for the hosts that have chosen this hub to connect to it
_LONGEST_DETAIL = 4000


def carried_over(run: State) -> dict[str, Any] | None:
    """What every host is told, in case it becomes the hub. None before the first attempt."""
    if not (run.settings.hub_may_move and run.hosts.plan):
        return None
    verdict, policy = run.attempt.verdict(), run.policy
    first = [cause.replace(detail=cause.detail[-_LONGEST_DETAIL:]) for cause in verdict.causes[:1]]
    has_succeeded = run.attempt.is_ending and not verdict.causes
    is_recording = isinstance(run.stage, stages.Recording | stages.Requeueing)
    return {
        "is_over": run.is_told_to_stop or has_succeeded or is_recording,
        "restarts": [run.restarts, run.regroupings, policy.restarted_at],
        "policy": [policy.failed_starts, policy.delay, run.attempt.stall.start_took],
        "hosts": [run.hosts.plan, run.hosts.suspects, run.hosts.most_used, run.first_machine],
        "verdict": [[cause.values() for cause in first], verdict.code],
        "is_regrouping": run.is_regrouping or regrouping.is_asked_for(run),
        "is_recorded": run.is_recorded,
        "is_starting": not run.attempt.roster.all_joined or run.contact.has_unwelcomed,
    }


# A new hub


def take_over(run: State, _: int, event: stages.TookOver) -> None:
    assert isinstance(run.stage, stages.Preparing)
    early, carried, policy, hosts = run.stage.events, event.run, run.policy, run.hosts
    run.began_at = run.now - event.age
    run.restarts, run.regroupings, policy.restarted_at = carried["restarts"]
    policy.failed_starts, policy.delay, run.attempt.stall.start_took = carried["policy"]
    plan, suspects, hosts.most_used, run.first_machine = carried["hosts"]
    hosts.adopt(dict(plan))
    hosts.excluded |= suspects
    run.is_told_to_stop |= carried["is_over"]
    run.is_regrouping, run.is_recorded = carried["is_regrouping"], carried["is_recorded"]
    _end_last_attempt(run, event)
    settings = run.settings
    # A hub that is alive has stepped down by now, give or take two pings.
    wait = 0 if event.is_old_hub_gone else 2 * settings.ping_interval
    wait += (settings.cut_off_grace + 1) * (event.may_have_ranks or not event.is_old_hub_gone)
    # A supervisor that was cut off as it called the old hub may yet get its Start.
    last_start = run.now + p.WELCOME_WAIT * carried["is_starting"]
    run.old_hosts_gone_at = last_start + settings.peer_timeout + settings.cut_off_time
    run.stage = stages.TakingOver(run.now + _GATHER_WAIT, run.now + wait)
    if early:
        leave_unless_stopped(run, *early[0])


def _end_last_attempt(run: State, event: stages.TookOver) -> None:
    findings, (causes, code) = run.attempt.findings, event.run["verdict"]
    how = "its rankguard " + ("has died" if event.is_old_hub_gone else "no longer answered")
    lost = p.Cause(v.NODE_LOST, codes.LOST, how, None, event.old_hub)
    findings.add(p.Cause(*causes[0]) if causes else lost)
    findings.own_status, run.attempt.stage = code, Done()
    run.is_growing = run.is_regrouping  # so a TERM that was for a regrouping ends nothing
    run.is_judged = run.attempt.verdict().status == "FAILED"


def go_on_with_majority(run: State, rank: int, event: stages.HostsChanged) -> None:
    assert isinstance(run.stage, stages.TakingOver)
    regrouping.note(run, rank, event)
    if event.has_majority:
        run.do(p.Say(f"{run.form.host} is the job's first host now, and has its record"))
        restarts.resume(run, run.stage.old_ranks_gone_at)


# Stepping down


def note_hosts(run: State, rank: int, event: stages.HostsChanged) -> None:
    """Once a majority knows that the job is over, no other hub can follow, and this one stays."""
    if not (event.has_majority or run.is_end_agreed):
        lose_majority(run)
    elif isinstance(run.stage, stages.Regrouping):
        regrouping.recount(run, rank, event)
    else:
        regrouping.note(run, rank, event)
        if isinstance(run.stage, stages.Parting):
            regrouping.end_if_all_leave(run)


def lose_majority(run: State, *_: object) -> None:
    code = 128 + signal.SIGTERM if run.form.host in run.leaving else None
    _step_down(run, "this host is cut off from most of the others", code)


def make_way(run: State, *_: object) -> None:
    """This host has come back, and the job that it was to start is running."""
    _step_down(run, "", None)


def note_agreement(run: State, _: int, event: stages.EndAgreed) -> None:
    run.is_end_agreed = event.holds


def _step_down(run: State, why: str, code: int | None) -> None:
    if isinstance(run.stage, stages.CheckingHost | stages.RunningHook):
        run.do(stages.CancelCommand())
    run.attempt.begin_shutdown(run.now)
    run.contact.close()
    run.stage = stages.Done(codes.LOST)
    run.do(stages.StepDown(why, code))


# Hosts that leave


def means_one_host(run: State, rank: int, event: Message) -> bool:
    """Whether this TERM, or the death of our guard, ends only one host's part in the job."""
    others = run.present.keys() - {regrouping.host_of(run, rank)}
    carried = carried_over(run)
    if run.is_stopped_by_user or not (carried and others) or carried["is_over"]:
        return False
    if isinstance(event, p.Lost):
        return rank == HUB
    can_do_without = run.form.is_elastic or run.leaving or regrouping.idle_hosts(run)
    return _is_term(event) and bool(can_do_without)


def _is_term(event: Message) -> bool:
    return isinstance(event, p.Signalled) and event.signum == signal.SIGTERM


def leave_unless_stopped(run: State, rank: int, event: Message) -> None:
    """As a new hub. To end the whole job, it must stay until a majority has come to hear that."""
    if isinstance(event, p.Lost) or (_is_term(event) and not run.is_stopped_by_user):
        leave_at_once(run, rank, event)
    else:
        moves.forbid_restart(run, rank, event)


def leave_after_save(run: State, rank: int, event: Message) -> None:
    if not means_one_host(run, rank, event):
        moves.stop_attempt(run, rank, event)
    elif isinstance(event, p.Signalled):
        host = regrouping.host_of(run, rank)
        run.leaving.add(host)
        run.term_at = min(run.term_at, run.now)
        why = f"received SIGTERM on {host.partition('#')[0]}"
        moves.to_attempt(run, rank, event.replace(why=why))
    else:
        leave_at_once(run, rank, event)


def leave_after_sweep(run: State, rank: int, event: Message) -> None:
    if rank != HUB or not means_one_host(run, rank, event):
        is_swept = isinstance(run.stage, stages.Sweeping)
        (moves.forbid_restart if is_swept else moves.stop_awaiting_launcher)(run, rank, event)
    elif isinstance(event, p.Signalled):
        run.leaving.add(run.form.host)
    else:
        leave_at_once(run, rank, event)


def leave_between_attempts(run: State, rank: int, event: Message) -> None:
    if rank != HUB or not means_one_host(run, rank, event):
        restarts.cancel(run, rank, event)
    elif isinstance(run.stage, stages.Parting) and isinstance(event, p.Signalled):
        run.leaving.add(run.form.host)
        regrouping.end_if_all_leave(run)
    else:
        leave_at_once(run, rank, event)


def leave_at_once(run: State, _: int, event: Message) -> None:
    if isinstance(event, p.Signalled):
        _step_down(run, "this host has left the job, and the others go on", 128 + event.signum)
    else:
        _step_down(run, "rankguard itself was killed here; the other hosts go on", codes.LOST)


def part(run: State, *_: object) -> None:
    """The other hosts have had no TERM."""
    leaving, run.leaving = run.leaving, set()
    run.present = {name: ranks for name, ranks in run.present.items() if name not in leaving}
    run.do(stages.DismissHosts(sorted(leaving - {run.form.host})))
    if run.form.host in leaving:
        restarts.note_attempt(run)
        leave_at_once(run, HUB, p.Signalled(signal.SIGTERM))
    else:
        regrouping.regroup(run, restarts.old_ranks_gone_at(run))
