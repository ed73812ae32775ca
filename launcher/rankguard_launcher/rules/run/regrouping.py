"""Where there is one command on each host: when enough are there, and when the job regroups.

An elastic job regroups when a host is lost or one has come. So does any job that can do without
a host that has had TERM. Regrouping does not count as a restart.
"""

from math import inf

from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import HUB, Message
from rankguard_launcher.model.settings import SHORT_PEER_TIMEOUT
from rankguard_launcher.rules.attempt.stages import RestartWanted, Running
from rankguard_launcher.rules.run import moves, stages
from rankguard_launcher.rules.run.state import State

_CALL_TAKES = 3.0  # a call that went out while we were away must first time out


def note(run: State, _: int, event: stages.HostsChanged) -> None:
    if {name for name, *_ in event.hosts} - run.present.keys() - {*event.spares}:
        run.last_came_at = run.now
    run.present = {name: ranks for name, ranks, _ in event.hosts}
    run.spares, run.old_hosts_missing = set(event.spares), event.missing
    run.all_are_idle = all(is_idle for *_, is_idle in event.hosts)


def idle_hosts(run: State) -> list[str]:
    """Those that could take another's place."""
    known = {*dict(run.hosts.plan), *run.hosts.excluded, *run.leaving}
    return [name for name in run.present if name not in known]


def host_of(run: State, rank: int) -> str:
    for name, count in run.hosts.plan if rank != HUB else ():
        if (rank := rank - count) < 0:
            return name
    return run.form.host


def at_work(run: State) -> set[str]:
    """The hosts from whose ranks the hub still hears."""
    names, first = set(), 0
    for name, count in run.hosts.plan if isinstance(run.stage, stages.Attempting) else ():
        if not run.attempt.roster.reachable.isdisjoint(range(first, first + count)):
            names.add(name)
        first += count
    return names


def _last_call(run: State) -> float:
    is_full = len(run.present.keys() - run.spares) == run.form.nodes[1]
    return run.last_came_at + (0 if is_full else run.settings.last_call)


# The first attempt


def await_hosts_or_begin(run: State, *_: object) -> None:
    assert isinstance(run.stage, stages.Preparing)
    events = run.stage.events
    if run.form.nodes and not any(
        isinstance(e, p.Signalled | p.Lost | p.Failed) for _, e in events
    ):
        run.stage = stages.AwaitingHosts(events, inf, run.now + run.settings.startup_timeout)
        _time_the_start(run)
    else:
        moves.begin(run)


def count(run: State, rank: int, event: stages.HostsChanged) -> None:
    note(run, rank, event)
    _time_the_start(run)


def _time_the_start(run: State) -> None:
    stage = run.stage
    assert isinstance(stage, stages.AwaitingHosts)
    are_enough = len(run.present.keys() - run.spares) >= run.form.nodes[0]
    starts_at = max(_last_call(run), _running_job_calls_by(run)) if are_enough else inf
    run.stage = stage.replace(until=min(starts_at, stage.limit))


def _running_job_calls_by(run: State) -> float:
    """These hosts may have come back to a job that the absent ones still run.

    To start a second job beside it could spoil its checkpoints. So we give those hosts the time
    to notice that their hub is gone, to end their ranks, and to call the endpoint from a new hub.
    TCP tries ever more rarely, so they may notice only half a peer timeout after our return.
    """
    (fewest, most), times = run.form.nodes, run.settings
    if not run.form.hosts_may_return or most - len(run.present.keys() - run.spares) < fewest:
        return run.now
    if times.may_shorten_peer_timeout:  # as that job has done, if it can do without us
        times = times.changed(peer_timeout=SHORT_PEER_TIMEOUT)
    return run.began_at + times.peer_timeout / 2 + times.cut_off_time + _CALL_TAKES


def start_or_give_up(run: State, *_: object) -> None:
    if shortfall := _shortfall(run, run.form.nodes[0]):
        message = f"{shortfall} after {text.duration(run.settings.startup_timeout)}"
        hint = "Check the output of the missing hosts, their key, and the firewall."
        stop_awaiting_hosts(run, HUB, p.Failed(v.DEADLINE, codes.TIMED_OUT, message, "", hint))
    else:
        run.hosts.adopt(_with_spares(run, run.present))
        moves.begin(run)


def refuse(run: State, rank: int, event: stages.HostDisagrees) -> None:
    """Once the job has begun, only the newcomer is turned away."""
    failure = p.Failed(v.SETUP_FAILED, codes.CANNOT_START, event.why)
    if isinstance(run.stage, stages.AwaitingHosts):
        stop_awaiting_hosts(run, rank, failure)
    else:
        moves.to_attempt(run, rank, failure)


def stop_awaiting_hosts(run: State, rank: int, event: Message) -> None:
    """An attempt on no host gives the verdict."""
    moves.stop_attempt(run, rank, event)
    moves.begin(run)


def _shortfall(run: State, fewest: int) -> str:
    if len(run.present) >= fewest:
        return ""
    names = ", ".join(list(run.present)[:8]) + ", ..." * (len(run.present) > 8)
    return f"only {len(run.present)} of {fewest} hosts had joined ({names})"


# Regrouping


def grows_at(run: State) -> float:
    attempt = run.attempt
    if not (run.form.is_elastic and isinstance(run.stage, stages.Attempting)):
        return inf
    is_busy = (
        isinstance(attempt.stage, Running) and len(attempt.roster.running) == attempt.roster.size
    )
    is_free = not (run.is_growing or run.is_told_to_stop or attempt.work_is_over)
    return _last_call(run) if is_busy and is_free and newcomers(run) else inf


def newcomers(run: State) -> list[str]:
    """Those for which the job has room. A spare only fills a place that a host has had."""
    size = len(run.hosts.plan)
    has_room = {False: size < max(run.form.nodes or [0]), True: size < run.hosts.most_used}
    return [name for name in idle_hosts(run) if has_room[name in run.spares]]


def grow(run: State, *_: object) -> None:
    """As for a TERM, the ranks agree on a step and have the checkpoint timeout."""
    run.is_growing = True
    why = f"the ranks got SIGTERM, so that {', '.join(newcomers(run))} can join"
    moves.to_attempt(run, HUB, RestartWanted(why, may_save=True))


def is_asked_for(run: State) -> bool:
    """The attempt has ended only so that the job can grow, or some hosts can leave."""
    findings = run.attempt.findings
    is_ours = [cause.kind for cause in findings.causes[:1]] == [v.SIGNAL]
    return (run.is_growing or run.term_at < inf) and is_ours and not findings.left


def end_if_all_leave(run: State) -> None:
    staying = run.present.keys() - run.leaving
    if staying.isdisjoint(dict(run.hosts.plan)) and len(staying) < _fewest(run):
        run.is_told_to_stop = True
        moves.record(run)


def has_lost_a_host(run: State) -> bool:
    is_gone = dict(run.hosts.plan).keys() - run.present.keys()
    return run.form.is_elastic and bool(is_gone or run.contact.lost_in_silence)


# Later attempts


def regroup(run: State, old_ranks_gone_at: float) -> None:
    limit = run.now + (run.settings.startup_timeout if run.form.hosts_may_return else 0)
    run.stage = stages.Regrouping(inf, limit, old_ranks_gone_at)
    _time_the_restart(run)


def recount(run: State, rank: int, event: stages.HostsChanged) -> None:
    note(run, rank, event)
    _time_the_restart(run)


def _time_the_restart(run: State) -> None:
    """A host that is not idle soon is lost, and leaves the count."""
    stage = run.stage
    assert isinstance(stage, stages.Regrouping)
    is_short = len(_usable(run)) < _fewest(run)
    until = inf if not run.all_are_idle else stage.limit if is_short else run.now
    until = max(until, run.old_hosts_gone_at) if run.old_hosts_missing else until
    if is_short and run.now < until < inf == stage.until:
        wait = text.duration(until - run.now)
        run.do(p.Say(f"a host is missing; waiting up to {wait} for it, or for another"))
    run.stage = stage.replace(until=until)


def choose(run: State) -> str:
    """Makes the next attempt's plan, or says why there is none."""
    if len(_usable(run)) >= _fewest(run):
        run.hosts.adopt(_next_plan(run))
        return ""
    unusable = [name for name in run.present if name in run.hosts.unusable]
    faults = "; ".join(f"{name.partition('#')[0]} {run.hosts.excluded[name]}" for name in unusable)
    return _shortfall(run, _fewest(run)) or f"{faults}; there is no spare host"


def unchecked_spare(run: State) -> str | None:
    """One that the next plan would bring in."""
    known = {*dict(run.hosts.plan), *run.checked_spares, *run.hosts.excluded}
    return next((name for name in _next_plan(run) if name in run.spares - known), None)


def _usable(run: State) -> dict[str, int]:
    return {name: ranks for name, ranks in run.present.items() if name not in run.hosts.unusable}


def _next_plan(run: State) -> dict[str, int]:
    usable = _usable(run)
    fit = {name: ranks for name, ranks in usable.items() if name not in run.hosts.excluded}
    return _with_spares(run, fit if len(fit) >= _fewest(run) else usable)


def _with_spares(run: State, hosts: dict[str, int]) -> dict[str, int]:
    """A spare takes the very place of the host that is missing, so other ranks stay put."""
    plan = [host for host in hosts.items() if host[0] not in run.spares]
    before = [name for name, _ in run.hosts.plan]
    spares = sorted((name for name in hosts if name in run.spares), key=lambda n: n not in before)
    places = [at for at, name in enumerate(before) if name not in hosts or name in run.spares]
    for spare in spares[: max(run.hosts.most_used, _fewest(run), len(plan)) - len(plan)]:
        plan.insert(places.pop(0) if places else len(plan), (spare, hosts[spare]))
    return dict(plan)


def _fewest(run: State) -> int:
    return run.settings.min_nodes or run.form.nodes[0]
