"""The rules that table.py names, in the order in which a run meets them; see also restarts.py."""

from math import inf

from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import HUB, Message
from rankguard_launcher.model.settings import OFF, SHORT_GRACE, SHORT_PEER_TIMEOUT
from rankguard_launcher.rules.attempt import losses
from rankguard_launcher.rules.run import stages
from rankguard_launcher.rules.run.state import State
from rankguard_launcher.rules.table import Messages

_TRACKER_WAIT = 5.0  # after a signal, for a run that is being created and would else stay RUNNING
LAUNCHER_WAIT = 0.2  # once the code is known and a rank is missing
_SHORTEST_PATIENCE = 3.0

# An attempt


def begin(run: State, *_: object) -> None:
    assert isinstance(run.stage, stages.Preparing | stages.AwaitingHosts)
    run.renew()
    run.do(stages.BeginAttempt())
    await_ranks(run, run.stage.events)


def await_ranks(run: State, events: Messages) -> None:
    run.stage = stages.Attempting(events)
    if run.form.in_front and not run.form.may_queue:
        run.attempt.expect_ranks(run.now)


def to_attempt(run: State, rank: int, event: Message) -> None:
    assert isinstance(run.stage, stages.Preparing | stages.AwaitingHosts | stages.Attempting)
    run.stage.events.append((rank, event))


def admit(run: State, rank: int, member: p.Joined) -> None:
    """Our own notices count from when rank 0 is there, as a launcher may have waited in a queue."""
    to_attempt(run, rank, member)
    if rank == 0 and run.notices is None:
        after, since = run.settings.exit_after, run.began_at if run.restarts else run.now
        run.notices = [(since + after, f"it had run {text.duration(after)} (--exit-after)")]
        if run.settings.exit_margin < OFF:
            run.do(stages.AskTimeLeft())


def note_launcher_gone(run: State, *_: object) -> None:
    run.stage = run.stage.replace(launcher_runs=False)


def step_attempt(run: State, stage: stages.Attempting) -> None:
    orders = run.attempt.step(run.now, stage.events)
    run.orders += _start(run, orders) if any(type(o) is p.Start for _, o in orders) else orders
    if run.is_suspended and any(isinstance(event, p.Joined) for _, event in stage.events):
        run.orders.append((HUB, p.Paused(True)))  # for the newcomer, and for what has just started
    stage.events.clear()
    if run.attempt.findings.causes:
        _share_findings(run)
    if run.attempt.is_ending:
        run.contact.ping_more_often(run.now)


def _start(run: State, orders: Messages) -> Messages:
    """All ranks have joined. Before their Start, they hear what follows from where they are."""
    members, first = run.attempt.roster.members, Messages()
    if run.given.may_shorten_peer_timeout and run.form.pool:
        if run.has_more and run.hosts.can_lose_one(members.values()):
            run.attempt.settings = run.settings = run.given.changed(peer_timeout=SHORT_PEER_TIMEOUT)
            run.contact.follow(run.settings, run.now)
        first.append((HUB, p.PeerTimeout(run.settings.peer_timeout)))
    if run.is_last_attempt:
        first.append((HUB, p.NoRestart()))
    run.first_machine = run.first_machine or members[0].machine
    if members[0].machine != run.first_machine:
        moved = {"rank_0_has_moved": True}
        orders = [(r, o.replace(**moved) if type(o) is p.Start else o) for r, o in orders]
    return first + orders


def _share_findings(run: State) -> None:
    verdict = run.attempt.findings.verdict()
    if run.noted != (verdict.causes, verdict.code):
        run.noted = verdict.causes, verdict.code
        run.do(stages.RecordCauses(verdict))
        so_far = p.VerdictSoFar(verdict.causes[0].replace(detail="").values(), verdict.code)
        if so_far != run.so_far:
            run.so_far = so_far
            run.orders.append((HUB, so_far))


# Signals and notices


def forbid_restart(run: State, rank: int, event: Message) -> None:
    """A rank's loss is a failure like any other, and once ranks are dismissed, their launcher may
    send them a TERM of its own."""
    is_heard = isinstance(run.stage, stages.Attempting) and not isinstance(event, p.Lost)
    run.is_told_to_stop |= rank == HUB or is_heard
    run.has_had_notice |= isinstance(event, p.Noticed)


def stop_attempt(run: State, rank: int, event: Message) -> None:
    forbid_restart(run, rank, event)
    to_attempt(run, rank, event)


def stop_preparing(run: State, rank: int, event: Message) -> None:
    assert isinstance(run.stage, stages.Preparing)
    stop_attempt(run, rank, event)
    run.stage = run.stage.replace(until=min(run.stage.until, run.now + _TRACKER_WAIT))


def hurry(run: State, *_: object) -> None:
    run.do(stages.RequeueNow())


def note_stop_command(run: State, *_: object) -> None:
    run.is_stopped_by_user = True


def suspend(run: State, _: int, event: p.Paused) -> None:
    if event.paused != run.is_suspended:
        run.is_suspended = event.paused
        run.orders.append((HUB, event))


def time_margin(run: State, _: int, event: stages.TimeLeft) -> None:
    margin = run.settings.exit_margin
    if isinstance(event.answer, str):
        run.do(p.Say(f"--exit-margin does nothing: the time limit is unknown ({event.answer})"))
    else:
        reason = f"the time limit was {text.duration(margin)} away (--exit-margin)"
        run.notices = sorted([*(run.notices or ()), (run.now + event.answer - margin, reason)])


# The end of a launch


def conclude(run: State, launcher_runs: bool) -> None:
    if run.form.in_front:
        _await_launcher(run, launcher_runs)
    else:
        record(run)  # first, since a launcher may kill us as soon as one rank exits


def _is_whole(run: State) -> bool:
    roster, findings = run.attempt.roster, run.attempt.findings
    return len(roster.reachable) == roster.size and not (findings.left or findings.stuck)


def _is_cut_short_in_starting(run: State) -> bool:
    """Supervisors that we have yet to hear from may be there, and only the launcher knows them."""
    roster = run.attempt.roster
    is_lossless = len(roster.reachable) == len(roster.members)
    return bool(run.attempt.stop.signum) and is_lossless and not roster.all_joined


def _await_launcher(run: State, launcher_runs: bool) -> None:
    verdict, grace = run.attempt.verdict(), run.settings.term_grace
    # Ranks whose agent died may still be saving, and the launcher exits when they have.
    has_orphans = run.contact.left_alone and not run.contact.lost_in_silence
    term_at = max(run.attempt.stop.save_ends, -inf if run.settings.serve else run.now)
    saving = term_at + run.settings.cut_off_grace - run.now if has_orphans else 0
    # A launcher may answer a code by killing those. Our own would only complain and linger.
    is_withheld = run.form.size or (saving > 0 and not run.form.nodes)
    _give_code(run, 0 if is_withheld else verdict.code)
    will_exit = _is_whole(run) or (_is_cut_short_in_starting(run) and run.attempt.roster.members)
    most = run.attempt.shutdown_by + grace - run.now - LAUNCHER_WAIT if will_exit else 0
    most = max(most, _SHORTEST_PATIENCE if has_orphans else LAUNCHER_WAIT, saving)
    patience = max(min(grace, SHORT_GRACE), _SHORTEST_PATIENCE, saving) if verdict.causes else most
    run.stage = stages.AwaitingLauncher(run.now + min(patience, most), patience, run.now + most)
    if not launcher_runs:
        sweep(run)


def _give_code(run: State, code: int) -> None:
    run.orders.append((HUB, p.Exit(code)))
    run.contact.close()


def stop_awaiting_launcher(run: State, rank: int, event: Message) -> None:
    """After a success the launcher has a moment more, as it may be passing the last output on."""
    forbid_restart(run, rank, event)
    stage = run.stage
    assert isinstance(stage, stages.AwaitingLauncher)
    if rank != HUB or not isinstance(event, p.Signalled):
        return
    if not run.attempt.findings.causes:
        run.attempt.stop.signum, limit = event.signum, min(stage.limit, run.now + SHORT_GRACE)
        run.stage = stage.replace(until=min(stage.until, limit), limit=limit)
    elif event.again:
        sweep(run)


def wait_for_reader(run: State, *_: object) -> None:
    stage = run.stage
    assert isinstance(stage, stages.AwaitingLauncher)
    run.stage = stage.replace(until=min(run.now + stage.patience, stage.limit))
    wait_for_launcher(run)


def wait_for_launcher(run: State, *_: object) -> None:
    """After a success it is ended only once it has done nothing for the stop timeout."""
    attempt = run.attempt
    is_success = not (attempt.findings.causes or run.settings.serve) and _is_whole(run)
    if is_success and not attempt.stop.signum:
        until = max(attempt.shutdown_by, run.now + run.settings.stop_timeout)
        run.stage = run.stage.replace(until=until, limit=until)


def judge_launcher(run: State, _: int, event: p.LauncherExited) -> None:
    if _is_whole(run):
        losses.judge_launcher(run.attempt, event)


def launcher_is_late(run: State, *_: object) -> None:
    name = run.form.launcher
    if not run.attempt.verdict().causes:
        message = f"{name} had not exited in time, though all ranks had"
        hint = "Output may be lost. Check what reads it, or raise --stop-timeout."
        run.attempt.findings.add(p.Cause(v.DEADLINE, codes.TIMED_OUT, message, hint=hint))
    elif _is_whole(run) and not run.form.size:
        run.do(
            p.Say(f"{name} did not exit after its ranks, so it is being ended. Output may be lost")
        )
    sweep(run)


def sweep(run: State, *_: object) -> None:
    run.stage = stages.Sweeping()
    grace = _SHORTEST_PATIENCE if _is_cut_short_in_starting(run) else 2 * LAUNCHER_WAIT
    run.do(stages.Sweep(_is_whole(run), grace, awaits_deaths=not run.attempt.findings.stuck))


# The end


def record(run: State) -> None:
    if (causes := run.attempt.findings.causes) and run.hosts.finding and run.is_judged:
        causes[0] = causes[0].replace(hint=run.hosts.finding)
    run.stage = stages.Recording()
    run.do(stages.Record(run.attempt.verdict()))


def requeue_or_finish(run: State, *_: object) -> None:
    """Never for a failure of the program, unless the job was cut short as it was to restart."""
    attempt, verdict = run.attempt, run.attempt.verdict()
    is_of_hosts = any(cause.kind in v.OF_HOSTS for cause in verdict.causes[:1])
    is_of_hosts |= bool(attempt.findings.hardware_faults) and run.policy.may_help(attempt)
    would_restart = run.has_more and run.policy.may_help(attempt)
    would_restart &= run.is_told_to_stop and not run.policy.objection(attempt)
    if run.is_stopped_by_user or not run.settings.requeue:
        finish(run)
    elif verdict.status == "KILLED":
        _requeue(run, attempt.stop.is_heeded and bool(attempt.stop.notice))
    elif is_of_hosts or would_restart:
        _requeue(run, run.has_had_notice or not run.is_told_to_stop)
    else:
        finish(run)


def _requeue(run: State, left_early: bool) -> None:
    attempt, run.stage = run.attempt, stages.Requeueing()
    ranks = *attempt.findings.hardware_faults, *attempt.unusable
    nodes = filter(None, (attempt.roster.members[rank].node for rank in ranks))
    run.do(stages.Requeue(left_early, tuple(dict.fromkeys([*run.hosts.excluded, *nodes]))))


def finish(run: State, *_: object) -> None:
    run.stage = stages.Done(run.attempt.verdict().code)
    if not run.form.in_front:
        _give_code(run, run.stage.code)
