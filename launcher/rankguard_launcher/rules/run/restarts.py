"""From an attempt that has failed to the next, or to the record.

A restart is of one of two kinds. Either the ranks are launched again, on hosts that hosts.py has
chosen, or they restart *in place*, under the agents and thin parents that they have. That is the
only way inside a launcher, and it is what lets a standby outlive an attempt.
"""

from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import text
from rankguard_launcher.model.protocol import HUB, Message
from rankguard_launcher.model.repeats import SAME_SIGNAL
from rankguard_launcher.model.settings import OFF
from rankguard_launcher.rules.attempt.stages import RestartWanted
from rankguard_launcher.rules.run import moves, regrouping, stages
from rankguard_launcher.rules.run.state import State

_IN_FRONT = "Put rankguard in front of the launcher."


def renew(run: State, *_: object) -> None:
    """The ranks are killed, and the next attempt counts as no restart."""
    run.is_renewing = True
    moves.to_attempt(run, HUB, RestartWanted("restart() was called", may_save=False))


def is_possible(run: State) -> bool:
    """Whether another attempt could follow this one, however this one ends."""
    has_reason = run.has_more or run.form.is_elastic or run.leaving or run.is_renewing
    return bool(has_reason) and not run.is_told_to_stop


def is_in_sight(run: State) -> bool:
    """Whether the attempt is ending, and a new launch could follow though a host were lost."""
    attempt, form = run.attempt, run.form
    if not (attempt.is_ending and form.in_front and run.settings.peer_timeout < OFF):
        return False
    if run.is_told_to_stop or not (run.has_more or form.is_elastic or run.leaving):
        return False
    return regrouping.is_asked_for(run) or (
        run.policy.may_help(attempt) and not run.policy.objection(attempt)
    )


def announce_last_attempt(run: State) -> None:
    """As soon as that is certain, since a rank that is cut off must otherwise drop its save."""
    has_none_left = not (run.has_more or run.form.nodes) and run.settings.restart_window == OFF
    is_last = (run.is_told_to_stop and run.is_end_agreed) or has_none_left
    if is_last and run.settings.may_restart and run.form.in_front and not run.is_last_attempt:
        run.is_last_attempt = not run.settings.hold  # whose client may call restart()
        if run.is_last_attempt and run.attempt.roster.all_joined:
            run.orders.append((HUB, p.NoRestart()))


def end_attempt(run: State, launcher_runs: bool) -> None:
    """The ranks have cleaned up, and wait for our word."""
    is_wanted = not run.form.in_front or (run.settings.warm and launcher_runs)
    if is_wanted and _is_due(run):
        if not (obstacle := _obstacle_in_place(run)):
            _pause(run, run.now, in_place=True)
            return
        run.cold_because = obstacle
        if not run.form.in_front:
            run.do(stages.GiveUp(f"{obstacle}, so it needs a new launch. {_IN_FRONT}"))
    moves.conclude(run, launcher_runs)


def restart_or_record(run: State, _: int, event: stages.Swept) -> None:
    run.attempt.findings.left += event.left
    if not _is_due(run):
        moves.record(run)
    elif run.leaving:
        run.stage = stages.Parting(min(run.term_at, run.now) + SAME_SIGNAL)
        regrouping.end_if_all_leave(run)
    elif run.form.nodes:
        regrouping.regroup(run, old_ranks_gone_at(run))
    else:
        _choose_hosts(run, old_ranks_gone_at(run))


def old_ranks_gone_at(run: State) -> float:
    """By then, ranks that we could not reach have ended by themselves."""
    contact, settings = run.contact, run.settings
    if not contact.left_alone:
        return run.now
    since = max(contact.lost_at, contact.last_start + settings.peer_timeout)  # if cut off again
    since = max(since, run.attempt.shutdown_by) if run.attempt.roster.one_may_still_run else since
    return since + (
        settings.cut_off_time if contact.lost_in_silence else settings.cut_off_grace + 1
    )


def resume(run: State, old_ranks_gone_at: float) -> None:
    """Under a new hub."""
    if _is_due(run):
        note_attempt(run)
        regrouping.regroup(run, old_ranks_gone_at)
    else:
        moves.record(run)


def _is_due(run: State) -> bool:
    attempt, policy = run.attempt, run.policy
    is_asked_for = regrouping.is_asked_for(run) or (run.is_renewing and not attempt.findings.left)
    run.is_regrouping |= is_asked_for or regrouping.has_lost_a_host(run)
    if run.is_told_to_stop:
        return False
    if is_asked_for:
        return _has_hosts(run)
    if not (run.settings.may_restart and policy.may_help(attempt)):
        return False
    is_first_look, run.is_judged = not run.is_judged, True
    if is_first_look:
        policy.judge(attempt)
        run.hosts.judge(attempt, run.contact.losses)
    if run.has_more or run.is_regrouping:
        why_not = policy.objection(attempt)
    else:
        why_not = policy.exhaustion()
    if why_not and (run.settings.max_restarts or run.is_regrouping):
        run.do(stages.GiveUp(why_not))
    return not why_not and _has_hosts(run)


def _has_hosts(run: State) -> bool:
    if why_not := run.hosts.exclude_unusable(run.attempt):
        run.do(stages.GiveUp(why_not))
    return not why_not


def _obstacle_in_place(run: State) -> str:
    roster = run.attempt.roster
    if roster.uses_mpi or run.settings.serve:
        return "the program uses MPI"
    if run.contact.losses or not roster.all_joined:
        return "contact with a rank was lost"
    if run.is_regrouping or run.leaving or regrouping.newcomers(run):
        return "the hosts have changed"
    has_choice = run.hosts.has_choice or regrouping.idle_hosts(run) or _would_requeue(run)
    if run.attempt.unusable or (run.hosts.bad and has_choice):
        return "a host is to be left out"
    return "a host has failed its probe" if run.hosts.bad and run.settings.probe else ""


# Hosts


def _would_requeue(run: State) -> bool:
    """If the job were to end now, because of its hardware."""
    is_ours_to_launch = run.form.in_front and not run.form.nodes
    return is_ours_to_launch and bool(run.settings.requeue and run.attempt.findings.hardware_faults)


def _choose_hosts(run: State, old_ranks_gone_at: float) -> None:
    hosts = run.hosts
    if host := hosts.candidate():
        run.stage = stages.CheckingHost(host, old_ranks_gone_at)
        run.do(stages.CheckHost(host, host not in hosts.excluded, _would_requeue(run)))
        return
    faults = "; ".join(f"{host} {hosts.excluded[host]}" for host in hosts.bad)
    if faults and not hosts.shrink():
        fewest = run.settings.min_nodes
        more = f", and --min-nodes is {fewest}" if fewest else ""
        run.do(stages.GiveUp(f"{faults}; there is no spare host{more}"))
        moves.record(run)
        return
    _pause(run, old_ranks_gone_at, in_place=False)
    if faults:
        run.do(p.Say(f"{faults}; going on with {len(hosts.plan)} of the hosts"))


def hear_check(run: State, _: int, event: stages.HostChecked) -> None:
    stage, hosts = run.stage, run.hosts
    assert isinstance(stage, stages.CheckingHost)
    if run.form.nodes:
        _hear_check_of_waiting_spare(run, stage, event.problem)
        return
    if event.problem:
        if stage.host not in hosts.excluded:
            run.do(p.Say(f"the spare {stage.host} is not used: {event.problem}"))
        hosts.give_up_on(stage.host, hosts.excluded.get(stage.host, event.problem))
    elif (bad := hosts.take(stage.host)) != stage.host:
        run.do(p.Say(f"{bad} {hosts.excluded[bad]}; {stage.host} takes its place"))
    elif run.attempt.findings.hardware_faults:
        run.do(p.Say(f"there is no spare host, so the job tries {bad} again"))
    _choose_hosts(run, stage.old_ranks_gone_at)


def go_on_with_those_present(run: State, *_: object) -> None:
    assert isinstance(run.stage, stages.Regrouping)
    old_ranks_gone_at = run.stage.old_ranks_gone_at
    if spare := regrouping.unchecked_spare(run):
        run.stage = stages.CheckingHost(spare, old_ranks_gone_at)
        run.do(stages.CheckHost(spare))
    elif shortfall := regrouping.choose(run):
        run.do(stages.GiveUp(shortfall))
        moves.record(run)
    else:
        _pause(run, old_ranks_gone_at, in_place=False)


def _hear_check_of_waiting_spare(run: State, stage: stages.CheckingHost, problem: str) -> None:
    run.checked_spares.add(stage.host)
    if problem:
        run.do(p.Say(f"the spare {stage.host.partition('#')[0]} is not used: {problem}"))
        run.hosts.rule_out(stage.host, problem)
    regrouping.regroup(run, stage.old_ranks_gone_at)


# The wait, and the new attempt


def _pause(run: State, earliest: float, in_place: bool) -> None:
    run.stage = stages.Delaying(max(earliest, run.now + run.policy.delay), in_place)
    note_attempt(run)
    if run.policy.delay:
        run.do(p.Say(f"waiting {text.duration(run.policy.delay)} (--restart-delay)"))


def note_attempt(run: State) -> None:
    if not run.is_recorded:
        run.is_recorded = True
        run.do(stages.EndAttempt(run.attempt.verdict(), run.summary()))


def check_saves(run: State, *_: object) -> None:
    """Only now can no rank of the last attempt be writing one."""
    assert isinstance(run.stage, stages.Delaying)
    if run.settings.checkpoint_dir:
        run.stage = stages.CheckingSaves(run.stage.in_place)
        run.do(stages.CheckSaves())
    else:
        announce(run)


def judge_saves(run: State, _: int, event: stages.SavesChecked) -> None:
    if run.is_judged:
        run.policy.judge_start(event.has_saved)
    if not run.is_judged or not (objection := run.policy.objection(run.attempt)):
        run.stage = run.stage.replace(until=run.now)
        return
    run.do(stages.GiveUp(objection))
    moves.conclude(run, True) if _is_in_place(run) else moves.record(run)


def announce(run: State, *_: object) -> None:
    assert isinstance(run.stage, stages.Delaying | stages.CheckingSaves)
    if run.settings.on_restart:
        run.stage = stages.RunningHook(run.stage.in_place)
        run.do(stages.RunHook(run.attempt.verdict()))
    else:
        restart(run)


def note_hook_done(run: State, *_: object) -> None:
    """The restart follows this instant's other events, of which one may be a signal."""
    run.stage = run.stage.replace(until=run.now)


def restart(run: State, *_: object) -> None:
    members, in_place = run.attempt.roster.members, _is_in_place(run)
    is_regrouping = run.is_regrouping
    run.restarts, run.regroupings = run.restarts + 1, run.regroupings + is_regrouping
    if not is_regrouping:
        run.policy.count_restart(run.age)
    run.cold_because = "" if in_place else run.cold_because or "the launcher had exited"
    if in_place:
        for host in run.hosts.bad:  # it had nowhere to go
            run.hosts.take(host)
    elif run.form.nodes:
        regrouping.choose(run)  # anew, since hosts may have come or gone in the meantime
    run.renew(run.attempt.stall.start_took)
    run.do(stages.BeginAttempt(in_place, is_regrouping))
    if in_place:
        run.orders.append((HUB, p.RestartInPlace(run.restarts + 1)))
        run.stage = stages.Attempting(run.contact.hear(run.now, list(members.items())))
    else:
        moves.await_ranks(run, [])


def cancel(run: State, rank: int, event: Message) -> None:
    """A signal, a notice or a loss. After a rank's loss, a new launch may still follow."""
    if rank != HUB and not _is_in_place(run):
        return
    run.is_told_to_stop |= rank == HUB or not isinstance(event, p.Lost)
    run.has_had_notice |= isinstance(event, p.Noticed)
    if rank != HUB and isinstance(event, p.Lost) and not event.reachable:
        run.attempt.roster.lose(rank)
    _break_off(run, launcher_runs=True)


def lose_launcher(run: State, *_: object) -> None:
    if _is_in_place(run):
        _break_off(run, launcher_runs=False)


def _break_off(run: State, launcher_runs: bool) -> None:
    if isinstance(run.stage, stages.CheckingHost | stages.RunningHook):
        run.do(stages.CancelCommand())
    run.cold_because = "contact with a rank was lost"
    moves.conclude(run, launcher_runs) if _is_in_place(run) else moves.record(run)


def _is_in_place(run: State) -> bool:
    return getattr(run.stage, "in_place", False)
