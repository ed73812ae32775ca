"""The rules that table.py names."""

from math import inf

from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import Message
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.rank import stages
from rankguard_launcher.rules.rank.state import State

ANSWER_WAIT = 8  # for the hub's part in a signal or a notice; then this rank saves by itself


def do(rank: State, order: Message) -> None:
    rank.do(order)


def report(rank: State, event: Message) -> None:
    rank.report(event)


# Starting


def keep(rank: State, event: Message) -> None:
    assert isinstance(rank.stage, stages.Connecting)
    rank.stage.early.append(event)


def accept_welcome(rank: State, welcome: p.Welcome) -> None:
    rank.job, rank.settings = welcome.job, Settings(**welcome.job["settings"])
    rank.stage = stages.Admitted()
    rank.do(welcome)


def start(rank: State, order: p.Start) -> None:
    rank.is_deputy, rank.stage = order.deputy, stages.Running()
    rank.has_command = not rank.settings.serve or (order.host_rank, order.local_rank) == (0, 0)
    rank.running = {"rank", rank.settings.command_role} if rank.has_command else {"rank"}
    rank.do(order)


def note_peer_timeout(rank: State, order: p.PeerTimeout) -> None:
    rank.settings = rank.settings.changed(peer_timeout=order.seconds)


def note_last_attempt(rank: State, order: p.NoRestart) -> None:
    rank.is_last_attempt = True
    if isinstance(rank.stage, stages.Cleaning):  # it may be waiting for the next one's sake
        rank.do(order)


def report_failure(rank: State, event: p.Failed) -> None:
    if event.kind == v.SETUP_FAILED:  # so there is no save to wait for
        rank.running.clear()
    rank.report(event)


def report_end(rank: State, end: p.Ended) -> None:
    if end.gone:
        rank.running.discard(end.role)
    rank.report(end)


# Signals and notices


def report_signal(rank: State, event: p.Signalled) -> None:
    if not rank.signum:
        rank.signum, rank.by_slurm = event.signum, event.by_slurm
        rank.answer_by = rank.now + ANSWER_WAIT
    rank.report(event)


def note_signal(rank: State, order: p.Deliver) -> None:
    rank.signum = order.signum


def begin_saving(rank: State, order: p.Deliver) -> None:
    note_signal(rank, order)
    rank.stage = stages.Saving(rank.now + rank.settings.checkpoint_timeout)
    rank.do(order)


def deliver_another(rank: State, order: p.Deliver) -> None:
    if rank.is_delivered_early and order.signum == rank.signum:
        rank.is_delivered_early = False
    else:
        rank.do(order)


def note_heeded(rank: State, event: p.NoticeHeeded) -> None:
    rank.is_heeding = True
    rank.report(event)


def save_without_order(rank: State, *_: object) -> None:
    rank.is_delivered_early = True
    begin_saving(rank, p.Deliver(rank.signum, rank.by_slurm))
    stop_at_any_step(rank)


def relay(rank: State, order: p.Relay) -> None:
    if order.is_notice:
        rank.noticed_at = rank.now
    rank.do(order)


def freeze(rank: State, order: p.FreezeStep) -> None:
    rank.noticed_at = rank.now
    rank.agree_by = rank.now + ANSWER_WAIT
    rank.do(order)


def report_step(rank: State, event: p.StepFrozen) -> None:
    rank.is_heeding |= event.heard
    rank.report(event)


def stop_at(rank: State, order: p.StopAt) -> None:
    rank.agree_by = inf
    rank.do(order)


def stop_at_any_step(rank: State, *_: object) -> None:
    stop_at(rank, p.StopAt(None))


def suspend(rank: State, order: p.Paused) -> None:
    rank.is_suspended = order.paused
    rank.do(order)


def suspend_all(rank: State, event: p.Paused) -> None:
    """Our own at once, since a SIGSTOP may be next."""
    if event.paused != rank.is_suspended:
        suspend(rank, event)
        rank.report(event)


# Ending


def note_verdict(rank: State, order: p.VerdictSoFar) -> None:
    rank.so_far = order


def clear(rank: State, order: p.Terminate | p.Kill) -> None:
    rank.stage, rank.heard_at = stages.Cleaning(), rank.now
    rank.do(order)


def kill_with_parent(rank: State, event: p.Lost) -> None:
    """Whoever killed the thin parent meant to kill all of this rank."""
    rank.report(event)
    clear(rank, p.Kill())


def report_clean(rank: State, event: p.CleanedUp) -> None:
    rank.stage = stages.Clean()
    rank.report(event)


def leave(rank: State, order: p.Exit) -> None:
    rank.stage = stages.Done(stages.End(order.code))


def stay(rank: State, order: p.RestartInPlace) -> None:
    rank.job["attempt"], rank.so_far = order.attempt, None
    rank.stage = stages.Admitted()
    rank.do(order)


def clean_and_exit(rank: State, order: p.Exit) -> None:
    """The hub has given up on this rank, or had ended the job before it joined."""
    rank.stage = stages.CleaningAlone(stages.End(order.code))
    rank.do(p.Terminate(stalled=True))


# Without the hub


def give_up_joining(rank: State, _: Message) -> None:
    rank.do(p.Say("the job ended before this rank had joined it"))
    rank.stage = stages.Done(stages.End(codes.LOST))


def save_or_clean_alone(rank: State, loss: Message) -> None:
    """In front, a served job's other ranks stay too: the task may need them for its save."""
    end, role = _cut_off(rank, loss), rank.settings.command_role
    is_needed = role in rank.running or (
        not rank.has_command and rank.job["in_front"] and "rank" in rank.running
    )
    if is_needed and rank.now < _saves_until(rank) and not _may_be_followed(rank, end):
        if rank.signum and not isinstance(rank.stage, stages.Saving):
            begin_saving(rank, p.Deliver(rank.signum, rank.by_slurm))
        stop_at_any_step(rank)
        rank.stage = stages.SavingAlone(end, _saves_until(rank))
    else:
        rank.do(p.LoseWorld(_how(rank, loss)))
        _clean_alone(rank, end)


def go_on_cleaning(rank: State, loss: Message) -> None:
    rank.stage = stages.CleaningAlone(end := _cut_off(rank, loss))
    rank.do(p.LoseWorld(_how(rank, loss)))
    _hurry_for_restart(rank, end)


def leave_alone(rank: State, loss: Message) -> None:
    rank.stage = stages.Done(_cut_off(rank, loss))


def end_save_if_over(rank: State, end: p.Ended) -> None:
    if end.gone:
        rank.running.discard(end.role)
    if rank.settings.command_role not in rank.running:
        end_save(rank)


def end_save(rank: State, *_: object) -> None:
    assert isinstance(rank.stage, stages.SavingAlone)
    _clean_alone(rank, rank.stage.end)


def deliver_alone(rank: State, event: p.Signalled) -> None:
    kill_alone(rank) if event.again else rank.do(p.Deliver(event.signum, event.by_slurm))


def kill_if_insistent(rank: State, event: p.Signalled) -> None:
    if event.again:
        kill_alone(rank)


def kill_alone(rank: State, *_: object) -> None:
    assert isinstance(rank.stage, stages.SavingAlone | stages.CleaningAlone)
    rank.stage = stages.CleaningAlone(rank.stage.end)
    rank.do(p.Kill())


def finish_alone(rank: State, _: p.CleanedUp) -> None:
    assert isinstance(rank.stage, stages.CleaningAlone)
    rank.stage = stages.Done(rank.stage.end)


def _clean_alone(rank: State, end: stages.End) -> None:
    rank.stage = stages.CleaningAlone(end)
    rank.do(p.Terminate(rank.settings.stop_timeout if rank.signum or not end.hub_may_run else 0))
    _hurry_for_restart(rank, end)


def _hurry_for_restart(rank: State, end: stages.End) -> None:
    if _may_be_followed(rank, end):
        rank.do(p.ShortenGrace())


def _may_be_followed(rank: State, end: stages.End) -> bool:
    """By an attempt of this hub's or the next one's, which counts on our being gone."""
    settings = rank.settings
    has_a_hub = (end.hub_may_run and settings.may_restart) or settings.hub_may_move
    return has_a_hub and rank.job["in_front"] and not rank.is_last_attempt


def _saves_until(rank: State) -> float:
    if isinstance(rank.stage, stages.Saving):
        return rank.stage.ends
    if rank.signum:  # it has yet to be delivered
        return inf
    return rank.noticed_at + rank.settings.checkpoint_timeout if rank.is_heeding else -inf


def _cut_off(rank: State, loss: Message) -> stages.End:
    if rank.is_suspended:
        suspend(rank, p.Paused(False))
    rank.do(p.HangUp())
    end = _end(
        rank, _how(rank, loss), must_record=rank.is_deputy and not rank.settings.hub_may_move
    )
    return end.replace(hub_may_run=not isinstance(loss, p.HangUp) or loss.is_on_purpose)


def if_agent_dies(rank: State) -> stages.IfAgentDies:
    """A save that has begun keeps its time. If the hub dies with the agent, rank 0 records that."""
    stage = rank.stage
    if isinstance(stage, stages.SavingAlone):
        return stages.IfAgentDies(stage.until, stage.end)
    if isinstance(stage, stages.CleaningAlone | stages.Done):
        return stages.IfAgentDies(-inf, stage.end)
    until = _saves_until(rank) if isinstance(stage, stages.Running | stages.Saving) else -inf
    end = _end(rank, "rankguard itself was killed", must_record=rank.is_beside_hub)
    is_at_work = isinstance(stage, stages.Running | stages.Saving | stages.Cleaning)
    grace = rank.settings.cut_off_grace if is_at_work and not rank.settings.serve else 0
    return stages.IfAgentDies(until if until < inf else -inf, end, grace)


def _end(rank: State, how: str, must_record: bool) -> stages.End:
    if rank.so_far:
        verdict = v.of_lost_hub(p.Cause(*rank.so_far.cause), rank.so_far.code)
    elif rank.signum:
        message = f"received {text.signal_name(rank.signum)}"
        verdict = v.of_lost_hub(p.Cause(v.SIGNAL, 128 + rank.signum, message))
    else:
        where = None if rank.job["in_front"] else 0, rank.job["host"]
        verdict = v.of_lost_hub(p.Cause(v.NODE_LOST, codes.LOST, how, *where))
    # A launcher may answer a code by killing the ranks that still save. In front, nobody reads it.
    is_quiet = rank.job["in_front"] and not rank.settings.nnodes and _saves_until(rank) > rank.now
    return stages.End(verdict.code, verdict.causes[0] if must_record else None, False, is_quiet)


def _how(rank: State, loss: Message) -> str:
    who = "the rankguard command" if rank.job["in_front"] else "the rankguard of rank 0"
    who = "the first host's rankguard" if rank.settings.nnodes else who
    if isinstance(loss, stages.Silence):
        return f"no answer from {who} for {text.duration(rank.settings.peer_timeout)}"
    is_given_up = isinstance(loss, p.HangUp) and loss.is_on_purpose
    return f"{who} {'counted this rank as lost' if is_given_up else 'died'}"
