"""The state machine of one attempt at a job.

    JOINING -> RUNNING -> DRAINING -> STOPPING -> ENDING -> DONE
                  |  \\______ SAVING (a signal came) ______/
                   \\________ REACTING (a rank died) ____/

Any stage can go straight to ENDING, where every process gets TERM and then KILL.

Invariants:
- Once something has gone wrong, a timer is always set, and no event moves it later.
- A hint from inside a program ends nothing by itself; see departures.py.
- Nothing is killed until a roll call has shown which ranks had failed by themselves.
- A cause is never withdrawn, so a job that has failed cannot end with 0.
"""

import enum
import signal
from collections.abc import Sequence
from math import inf

from rankguard_launcher import protocol as p
from rankguard_launcher import text
from rankguard_launcher.core import verdict as v
from rankguard_launcher.core.batches import Batches
from rankguard_launcher.core.blame import first_to_fail
from rankguard_launcher.core.departures import Departures, Kind
from rankguard_launcher.core.notice import Agreement
from rankguard_launcher.core.roster import Roster
from rankguard_launcher.core.stall import StallWatch
from rankguard_launcher.model import codes
from rankguard_launcher.protocol import HUB, Cause, Diagnose, Message, Say
from rankguard_launcher.settings import Settings

ECHO_WAIT = 1.0  # for the real failure, after one that looks like its consequence
ROLL_CALL_WAIT = 0.5
DIAGNOSIS_WAIT = 1.0
SAME_NOTICE = 2.0  # within this, a repeat is one signal that came to several processes
AGREEMENT_WAIT = 5.0  # for every rank's step; then those that have answered stop without the rest
UNINFORMED_WAIT = 2.0  # for a task that we cannot tell of a lost rank, to print what it has heard
SAY_LEAVING_AFTER = 10.0
KILL_WAIT = 0.7  # for word from a supervisor after its KILL


class Stage(enum.IntEnum):
    JOINING = enum.auto()  # supervisors connect; no child has started
    RUNNING = enum.auto()
    SAVING = enum.auto()  # the command has the checkpoint timeout
    REACTING = enum.auto()  # the task has the shutdown grace
    DRAINING = enum.auto()  # the task has exited, and its batches run on
    STOPPING = enum.auto()  # the stop helper runs, and the servers exit
    ENDING = enum.auto()
    DONE = enum.auto()


Action = tuple[int, Message]  # to whom (HUB for everyone), and what


class Job:
    def __init__(
        self, settings: Settings, size: int | None, machine: str, in_front: bool, now: float
    ) -> None:
        self.settings = settings
        self.stage = Stage.JOINING
        self.roster = Roster(size)
        self.ledger = v.Ledger()
        self.signum: int | None = None
        self.notice: p.Noticed | None = None
        self.heeded = False
        self.work_over = False  # what remains is shutdown
        self.ends_by = inf  # the shutdown deadline plus the TERM grace
        self.front_is_lost = self.is_stalled = False
        self._machine, self._in_front, self._now = machine, in_front, now
        self._timers: dict[str, float] = {}
        self._actions: list[Action] = []
        self._batches = Batches()
        self._stall = StallWatch(settings)
        self._agreement: Agreement | None = None
        self._relayed_at: dict[int, float] = {}
        self._suspects: dict[int, p.Ended] = {}
        self._roll_call: set[int] | None = None  # who has yet to answer
        self._task: p.Ended | None = None  # its first word of failing, or its exit
        self._task_running = self._helper_running = self._connected = False
        self._stop_requested = self._launcher_gone = False
        self._unclean: set[int] = set()
        self._left: list[str] = []
        self._in_doubt: dict[str | None, tuple[str, ...]] = {}
        self._finishing: set[int] = set()
        self._departures = Departures(settings)
        self._hint_call: tuple[int, set[int]] | None = None  # about whom, and who has to answer
        self._watching = self._finalized = False
        self._front_loss: Cause | None = None  # not yet in the ledger: a signal may come first

    @property
    def deadline(self) -> float:
        """When `step` must be called, even if nothing has happened."""
        return min([*self._timers.values(), self._stall_deadline()])

    def expect_ranks(self, now: float) -> None:
        """Start the start-up timeout, unless a launcher may still be waiting in a queue."""
        self._timers.setdefault("startup", now + self.settings.startup_timeout)

    def step(self, now: float, events: Sequence[tuple[int, Message]] = ()) -> list[Action]:
        self._now = now
        if self._stall_deadline() <= now and not any(
            isinstance(event, p.Progress | p.Phases) for _, event in events
        ):
            self._stalled()  # before another cause of this instant can end the job
        for rank, event in events:
            if self.stage is not Stage.DONE:
                self._handle(rank, event)
        self._watch_departures()
        while self.stage is not Stage.DONE and self.deadline <= now:
            if self._stall_deadline() <= now:
                self._stalled()
            else:
                name = min(self._timers, key=self._timers.__getitem__)
                del self._timers[name]
                self._expire(name)
                self._watch_departures()
        self.ledger.settle()
        actions, self._actions = self._actions, []
        return actions

    def verdict(self) -> v.Verdict:
        verdict = self.ledger.verdict()
        if not verdict.causes and self.notice and self.heeded:
            code = self.settings.early_exit_code
            cause = Cause(v.NOTICE, code, f"left early because {self.notice.reason}")
            verdict = v.Verdict(code, (cause,))
        files = [f"{path} on {host}" for host, paths in self._in_doubt.items() for path in paths]
        fates = self.roster.grouped_fates()
        return verdict._replace(fates=fates, left=tuple(self._left), in_doubt=tuple(files))

    def _handle(self, rank: int, event: Message) -> None:
        match event:
            case p.Joined():
                self._joined(event)
            case p.Dialled():
                self.roster.dialled.add(rank)
                self._arrived(rank, self.roster.loading)
            case p.Initialized():
                self._arrived(rank, self.roster.initializing)
            case p.Ready():
                self._ready(rank)
            case p.Connected():
                self._connected = True
            case p.Failed(kind, code, message, detail, hint):
                self._abort(self._cause(kind, code, message, rank, detail, hint))
            case p.Ended(role="task"):
                self._task_ended(event)
            case p.Ended(role="helper"):
                self._helper_ended(event)
            case p.Ended():
                self._rank_ended(rank, event)
            case p.Failing() if self.stage < Stage.ENDING and rank not in self.roster.fates:
                self._failing(rank, event)
            case p.Concluded() if self.stage is Stage.RUNNING:
                self._order(Say(f"rank {rank} called MPI_Abort with 0, so the job ends"))
                self._end()
            case p.Outlived():
                self._departures.outlive(rank, self._now)
            case p.Waiting(how):
                self._departures.hear(rank, how, self._now)
            case p.Present(for_hint=True):
                self._answered_for_hint(rank)
            case p.Present() if self._roll_call is not None:
                self._answered(rank)
            case p.BatchFailed():
                self._batch_failed(rank if event.rank is None else event.rank, event)
            case p.BatchDrained(batch):
                self._batches.get(batch).drained = True
                self._time_batches()
            case p.BatchSeen(batch):
                self._batches.get(batch).seen = True
                self._time_batches()
            case p.Idle():
                self._timers.pop("drain", None)
                self._stall.busy = False
                self._request_stop()
            case p.Signalled():
                self._signalled(rank, event)
                if event.again:
                    self._end()
                    self._order(p.Kill())
            case p.Noticed():
                self._noticed(rank, event)
            case p.Frozen() if self._agreement:
                self._agreement.add(rank, event)
                self._agree()
            case p.Heeded():
                self.heeded = True
            case p.Progress(advanced, busy):
                if rank == 0 and not self.settings.each:
                    self._stall.busy = busy
                self._stall.restart(self._now, advanced)
            case p.Phases(stall_timeout=timeout):
                self._stall.set_phase_timeout(rank, timeout)
                self._stall.restart(self._now)
            case p.Diagnosed():
                self._diagnosed(event)
            case p.Lost():
                self.front_is_lost |= rank == HUB
                self._lost(rank, event)
            case p.LauncherExited():
                self._launcher_exited(event)
            case p.Finishing():
                self._finishing.add(rank)
            case p.Clean(left, output_lost, in_doubt):
                self._in_doubt[self.roster.host(rank)] = in_doubt  # the host's last look holds
                if output_lost and not self.ledger.causes:
                    message = "its output had not been read by the shutdown deadline"
                    hint = "Some is lost. Check what reads it, or raise --stop-timeout."
                    self.ledger.add(
                        self._cause(v.DEADLINE, codes.TIMED_OUT, message, rank, hint=hint)
                    )
                self._left += [f"{process} on {self.roster.host(rank)}" for process in left]
                self._unclean.discard(rank)
                self._finish_if_clean()

    def _expire(self, timer: str) -> None:
        settings, running = self.settings, sorted(self.roster.running)
        match timer:
            case "startup":
                late, what = self.roster.laggards()
                self._timed_out(f"{what} within", "startup_timeout", late)
            case "checkpoint":
                self._timed_out("the command had not exited after", "checkpoint_timeout", [])
            case "drain":
                self._blame_batches(self._now)
                self._timed_out("the task's batches still ran after", "shutdown_grace", [])
            case "stop":
                self.ends_by = self._now + settings.term_grace
                self._timed_out(f"{self._holdout()} after", "stop_timeout", [])
            case "batch":
                self._blame_batches(self._now - settings.shutdown_grace)
                if self.stage is not Stage.SAVING:
                    self._end()
            case "straggler":
                limit = text.duration(settings.straggler_timeout)
                message = f"{text.ranks(running)} still ran {limit} after another had finished"
                hint = "If ranks may finish that far apart, raise --straggler-timeout."
                self._abort(self._cause(v.STALL, codes.STALLED, message, running[0], hint=hint))
            case "stuck":
                self._end_for_departure()
            case "hint":
                self._close_hint_call()
            case "leaving" if ranks := self._departures.evidence(self._now, certain=True):
                wait = f"waiting up to {text.duration(settings.stop_timeout)} (--stop-timeout)"
                self._order(Say(f"{text.ranks(ranks)} failed, and has yet to exit; {wait}"))
            case "agreement" if self._agreement:
                self._agreement.waiting.clear()
                self._agree()
            case "echo":
                self._call_roll()
            case "roll call":
                self._close_roll_call()
            case "diagnosis" | "react" | "orphaned":
                self._end()
            case "clean":
                self._give_up_on(self._unclean - self._finishing)
                if self._unclean:
                    self._timers["finishing"] = max(self.ends_by + KILL_WAIT, self._now)
                    self._launcher_gone = True  # nobody is waited for twice
                else:
                    self._finish()
            case "finishing":
                self._give_up_on(set(self._unclean))
                self._finish()

    # Start-up

    def _joined(self, member: p.Joined) -> None:
        roster = self.roster
        if not roster.members and self.stage is Stage.JOINING:
            self.expect_ranks(self._now)
        roster.size = roster.size or member.size
        roster.members[member.rank] = member
        roster.reachable.add(member.rank)
        if self.stage is Stage.ENDING:
            self._unclean.add(member.rank)
            self._order(p.Terminate(), member.rank)
        elif member.size != roster.size or member.each not in (None, self.settings.each):
            message = "disagrees with the others on --each or on the number of ranks"
            self._abort(self._cause(v.SETUP_FAILED, codes.CANNOT_START, message, member.rank))
        elif roster.all_joined:
            self.stage = Stage.RUNNING
            roster.running = set(roster.members)
            if not self.settings.each:
                roster.loading, roster.initializing = set(roster.members), set(roster.members)
            self._task_running = not self.settings.each
            self._stall.busy = self.settings.each
            self._stall.restart(self._now)
            self._actions += roster.starts(self._machine, self._in_front).items()
            if self.notice:
                self._announce_notice(self.notice)

    def _arrived(self, rank: int, awaited: set[int]) -> None:
        if rank in awaited:
            awaited.remove(rank)
            if not awaited:
                self._order(p.Proceed())

    def _ready(self, rank: int) -> None:
        for awaited in (self.roster.loading, self.roster.initializing):
            self._arrived(rank, awaited)  # another server does not tell us of these
        self.roster.ready.add(rank)
        if self.roster.all_ready:
            self._timers.pop("startup", None)
            self._time_drain()

    # Exits

    def _task_ended(self, end: p.Ended) -> None:
        if not self._task and not end.ours:
            self._task = end
            if end.code:
                self._task_failed(end)
        if not end.gone:
            self._start_shutdown()
            return
        self._task_running = False
        if self.stage >= Stage.ENDING or end.ours:
            return
        self._timers.pop("checkpoint", None)
        self._start_shutdown()
        if not self._connected and (self.roster.size or 0) > 1 and self._serves_batches:
            self._order(Say("the task never connected; to run it on every rank, use --each"))
        if self._suspects and self.stage < Stage.REACTING:
            self.stage = Stage.REACTING
            self._call_roll()
        elif self.ledger.has(v.RANK_DIED, v.NODE_LOST):
            self._end()
        elif end.code and self._batches.unsettled():
            self.stage = Stage.REACTING
            self._call_roll()  # the batch may have failed because a rank is dying
        else:
            self.stage = Stage.DRAINING
            if self._serves_batches:
                self._order(p.Drain(), 0)
                self._time_drain()
            if self.settings.stop_helper or not self._serves_batches:
                self._request_stop()

    def _task_failed(self, end: p.Ended) -> None:
        if not (end.code == 1 and self.ledger.has(v.RANK_DIED, v.NODE_LOST)):
            self.ledger.own_status = end.code
        if not self._suspects and not self._batches.unsettled():
            self._blame_task()

    def _blame_task(self) -> None:
        """Once, and after the failures that the task's may follow from."""
        end = self._task
        if not end or not end.code or end.ours:
            return
        self._task = end.replace(ours=True)
        if end.code == 1 and self.ledger.has(v.RANK_DIED, v.NODE_LOST):
            self.ledger.own_status = 0
        elif end.batch and (batch := self._batches.get(end.batch)).cause:
            if not batch.blamed:
                self.ledger.add(batch.blame())
        elif not (self.signum and end.code == 128 + self.signum):
            self.ledger.add(self._cause(v.TASK_FAILED, end.code, f"the task {end.how}", 0))

    def _helper_ended(self, end: p.Ended) -> None:
        self._helper_running = False
        if end.code and not end.ours and 0 in self.roster.running:
            self._abort(self._cause(v.STOP_FAILED, end.code, f"the stop helper {end.how}", 0))
        elif not self.roster.running:
            self._end()

    def _rank_ended(self, rank: int, end: p.Ended) -> None:
        answered = self._roll_call is not None and rank not in self._roll_call
        by_us = end.ours or self.stage is Stage.ENDING or (answered and self.settings.each)
        expected = self.settings.each or self._stop_requested
        is_new = rank not in self.roster.fates
        was_failing = rank in self._departures.evidence(self._now, certain=False)
        self.roster.note_end(rank, end, by_us and not (was_failing and end.code))
        self._finalized |= end.finalized
        if not end.code:
            self._departures.leave(rank, end if self.settings.each else p.Ended("", 0), self._now)
        if is_new and not by_us and (end.code or not expected):
            self._suspect(rank, end)
        if self.stage >= Stage.ENDING:
            return
        if not self.roster.running and not self._task_running and not self._helper_running:
            self._end()
        elif self.settings.each and end.code == 0 and not (self.signum or self.notice):
            self._set("straggler", self.settings.straggler_timeout)

    # Ranks on their way out

    def _failing(self, rank: int, event: p.Failing) -> None:
        is_first = not (self._hint_call or self._suspects or self._evidence(certain=False))
        self._departures.fail(rank, event, self._now)
        if self.stage is Stage.SAVING:
            self._blame_departures()
        elif event.own:
            self._set("leaving", SAY_LEAVING_AFTER)
        if is_first and event.told:
            self._hint_call = rank, set(self.roster.reachable)
            self._set("hint", ROLL_CALL_WAIT)
            self._order(p.RollCall(for_hint=True))
        elif not self._hint_call and self._roll_call is None:
            self._order(p.Release(), rank)

    def _answered_for_hint(self, rank: int) -> None:
        if self._hint_call:
            self._hint_call[1].discard(rank)
            if not self._hint_call[1]:
                self._close_hint_call()

    def _close_hint_call(self) -> None:
        self._timers.pop("hint", None)
        if self._hint_call and all(end.echo for end in self._suspects.values()):
            self._departures.mark_first(self._hint_call[0])
        self._hint_call = None
        self._order(p.Release())

    def _evidence(self, certain: bool) -> dict[int, p.Ended]:
        found = self._departures.evidence(self._now, certain)
        return {rank: departure.end for rank, departure in found.items()}

    def _blame_departures(self) -> None:
        """Before another cause is entered, since a failure that is certain came earlier."""
        if self._evidence(certain=True):
            self._settle_blame()

    def _awaited(self) -> list[int]:
        """Nothing of this shortens a save, or the time of a job that is ending anyway."""
        if self.stage in (Stage.SAVING, Stage.REACTING) or self.stage >= Stage.ENDING:
            return []
        return self._departures.awaited(bool(self.roster.dialled))

    def _stuck_at(self, rank: int) -> float:
        return self._departures.stuck_at(rank, self.roster.running, self.roster.size or 0)

    def _watch_departures(self) -> None:
        awaited = self._awaited()
        if self._watching != bool(awaited) and self.stage < Stage.ENDING:
            self._watching = not self._watching
            self._departures.forget_waits()
            self._order(p.Watch(self._watching))
        self._timers.pop("stuck", None)
        if awaited:
            self._timers["stuck"] = min(map(self._stuck_at, awaited))

    def _end_for_departure(self) -> None:
        rank = min(self._awaited(), key=self._stuck_at)
        kind, end, *_ = self._departures.by_rank[rank]
        if kind is Kind.UNFINALIZED:
            message = "exited 0 without MPI_Finalize, and the other ranks went on waiting"
        elif kind is Kind.ABSENT:
            waiting = self._departures.waiting_in_mpi()
            verb = "waits" if len(waiting) == 1 else "wait"
            message = f"has left without calling MPI_Init, and {text.ranks(waiting)} {verb} "
            message += "for it in MPI_Init"
        else:
            self._departures.outlive(rank, self._now)
            self._rank_ended(rank, end)
            return
        self._abort(self._cause(v.TASK_FAILED, 1, message, rank))

    # Finding the first rank to fail

    def _suspect(self, rank: int, end: p.Ended) -> None:
        if self.stage is Stage.SAVING and self.settings.each:
            # Nobody's time is cut short, so there is nothing to settle first.
            if not end.echo and end.code != 128 + (self.signum or 0):
                self._blame_rank(rank, end)
        elif self.ledger.has(v.RANK_DIED):
            if not end.echo:
                self._blame_rank(rank, end)
        else:
            self._suspects[rank] = end
            if self.stage is not Stage.SAVING:
                self._start_shutdown()
            if end.echo:
                self._set("echo", ECHO_WAIT)
            else:
                self._call_roll()

    def _call_roll(self) -> None:
        self._timers.pop("echo", None)
        if self._roll_call is None:
            self._roll_call = set(self.roster.reachable)
            self._set("roll call", ROLL_CALL_WAIT)
            self._order(p.RollCall())

    def _answered(self, rank: int) -> None:
        if self._roll_call is not None:
            self._roll_call.discard(rank)
            if not self._roll_call:
                self._close_roll_call()

    def _close_roll_call(self) -> None:
        self._settle_blame()
        if self.stage is Stage.SAVING and self._task_running:
            self._lose_world()
        elif self._task_running:
            self._lose_world()
            self.stage = Stage.REACTING
            most = inf if self._serves_batches else UNINFORMED_WAIT
            self._set("react", min(self.settings.shutdown_grace, most))
        else:
            self._end()

    def _settle_blame(self) -> None:
        for timer in ("echo", "roll call"):
            self._timers.pop(timer, None)
        self._roll_call = None
        hints = self._departures.evidence(self._now, certain=not self._suspects)
        suspects = {rank: hint.end for rank, hint in hints.items()} | self._suspects
        self._suspects = {}
        for rank, hint in hints.items():
            if hint.kind is Kind.COMMAND and self.stage < Stage.ENDING and not self.signum:
                by = hint.since + self.settings.stop_timeout  # it has had part of that already
                self._timers["stop"] = min(by, self._timers.get("stop", inf))
            del self._departures.by_rank[rank]
            self.roster.fates.setdefault(rank, "failed")
        if suspects:  # a batch that failed just before may have failed of the same death
            self._blame_batches(self._now - ECHO_WAIT - ROLL_CALL_WAIT)
        for rank in first_to_fail(suspects, hints):
            if suspects[rank].echo and self.ledger.causes:
                self.roster.fates[rank] = "lost a connection to a failed rank"
            elif not self.signum or suspects[rank].code != 128 + self.signum:
                self._blame_rank(rank, suspects[rank])

    def _blame_rank(self, rank: int, end: p.Ended) -> None:
        kind = v.TASK_FAILED if self.settings.each else v.RANK_DIED
        if self.settings.each and not (end.code == 1 and self.ledger.has(v.NODE_LOST)):
            self.ledger.own_status = self.ledger.own_status or end.code
        how = end.how if end.code else f"{end.how} before it was asked to stop"
        cause = self._cause(kind, end.code or 1, how, rank, end.detail)
        self.ledger.add(cause if end.inner_rank is None else cause.replace(rank=end.inner_rank))
        self._departures.by_rank.pop(rank, None)

    def _lose_world(self) -> None:
        for cause in self.ledger.causes:
            if cause.kind in (v.RANK_DIED, v.NODE_LOST):
                where = "" if cause.rank is None else f"rank {cause.rank} ({cause.host}): "
                self._order(p.LoseWorld(where + cause.message), 0)
                return

    # Batches

    @property
    def _serves_batches(self) -> bool:
        return not (self.settings.each or self.settings.leader or self.settings.server)

    def _batch_failed(self, rank: int, event: p.BatchFailed) -> None:
        host = self.roster.host(rank) or ""
        if self.stage < Stage.ENDING and self._batches.fail(
            event.batch, rank, host, event.traceback, self._now
        ):
            self._order(p.FailBatch(event.batch, rank, host, event.traceback, event.skips), 0)
            self._time_batches()
            if self._task and self._task.code and not self._task_running:
                self._end()

    def _time_batches(self) -> None:
        self._timers.pop("batch", None)
        if self.stage < Stage.ENDING and (failed := self._batches.unsettled()):
            oldest = min(batch.failed_at for batch in failed)
            self._timers["batch"] = oldest + self.settings.shutdown_grace

    def _blame_batches(self, failed_by: float) -> None:
        for batch in self._batches.unsettled():
            if batch.failed_at <= failed_by + 1e-6:
                self.ledger.add(batch.blame())
        self._time_batches()

    def _time_drain(self) -> None:
        draining = self.stage in (Stage.DRAINING, Stage.STOPPING) and self._serves_batches
        if draining and self.roster.all_ready:
            self._set("drain", self.settings.shutdown_grace)

    def _request_stop(self) -> None:
        if self.stage is Stage.DRAINING:
            self.stage = Stage.STOPPING
            self._stop_requested = self._helper_running = True
            self._order(p.StopServers(), 0)

    # Signals and notices

    def _signalled(self, rank: int, event: p.Signalled) -> None:
        if self.signum or self.stage >= Stage.ENDING:
            return
        if any(not end.echo for end in self._suspects.values()):
            self._close_roll_call()
            if self.stage >= Stage.ENDING:
                return
        self._blame_departures()
        self.signum = event.signum
        message = f"received {text.signal_name(event.signum)}"
        self.ledger.add(self._cause(v.SIGNAL, 128 + event.signum, message, rank))
        if self.stage is Stage.JOINING or event.again:
            self._end()
            return
        if event.signum == signal.SIGINT:
            self._order(Say("interrupted; the job is ending. A second Ctrl-C kills it at once."))
        if self.stage is Stage.RUNNING:
            self.stage = Stage.SAVING
            self._timers.pop("orphaned", None)
            if self.settings.each:
                self._settle_blame()
            if not self._task:
                self._timers.pop("stop", None)
                self.work_over = False
            self._set("checkpoint", self.settings.checkpoint_timeout)
        self._freeze()
        self._order(p.Deliver(event.signum))

    def _noticed(self, rank: int, notice: p.Noticed) -> None:
        is_news = not self.notice or notice.signum or rank == HUB  # not each rank's own count
        self.notice = self.notice or notice
        if self.stage in (Stage.RUNNING, Stage.SAVING) and is_news:
            self._announce_notice(notice)

    def _announce_notice(self, notice: p.Noticed) -> None:
        for signum in sorted({notice.signum or 0, self.settings.notice_signal or 0} - {0}):
            if self._now - self._relayed_at.get(signum, -inf) > SAME_NOTICE:
                self._relayed_at[signum] = self._now
                self._order(p.Relay(signum))
        self._freeze()

    def _freeze(self) -> None:
        self._stall.saving = True
        self._timers.pop("straggler", None)
        if not self._agreement:
            self._agreement = Agreement(self.roster.reachable)
            self._set("agreement", min(AGREEMENT_WAIT, self.settings.checkpoint_timeout / 4))
            self._order(p.Freeze())

    def _agree(self) -> None:
        agreement = self._agreement
        if agreement and not agreement.waiting and not agreement.decided:
            agreement.decided = True
            self._timers.pop("agreement", None)
            self._order(p.StopAt(agreement.step))
            if self.notice and not (agreement.heard or self.signum):
                warning = "no program has called should_stop() or handles its signal, so far"
                self._order(Say(f"stop notice ({self.notice.reason}), but {warning}"))

    # Watchdogs and losses

    def _stall_deadline(self) -> float:
        watching = self.stage < Stage.ENDING and "diagnosis" not in self._timers
        return self._stall.deadline if watching else inf

    def _stalled(self) -> None:
        self._stall.silence()
        self._order(Diagnose())
        if self.settings.stall_action == "abort":
            self._blame_departures()
            self._blame_batches(self._now)
            self.ledger.settle()  # ranks that wait for a failed one are not the cause
            hint = "If it was only slow, raise --stall-timeout or call heartbeat() more often."
            self.ledger.add(Cause(v.STALL, codes.STALLED, self._stall_message(), hint=hint))
            self.work_over = True
            self._set("diagnosis", DIAGNOSIS_WAIT)

    def _stall_message(self) -> str:
        return f"no progress for {text.duration(self._stall.timeout)}"

    def _diagnosed(self, found: p.Diagnosed) -> None:
        why = f"; {found.why}" if found.why else ""
        if self.settings.stall_action == "warn":
            self._order(Say(f"{self._stall_message()}{why}\n{found.detail}".rstrip()))
            return
        for number, cause in enumerate(self.ledger.causes):
            if cause.kind == v.STALL and cause.rank is None:
                self.ledger.causes[number] = self._cause(
                    v.STALL,
                    codes.STALLED,
                    cause.message + why,
                    found.rank,
                    found.detail,
                    cause.hint,
                )
        self._end()

    def _lost(self, rank: int, event: p.Lost) -> None:
        roster = self.roster
        if not event.reachable:
            roster.reachable.discard(rank)
            self._unclean.discard(rank)
            roster.fates.setdefault(rank, "lost")
            roster.running.discard(rank)
        if self._agreement and not event.reachable:
            self._agreement.waiting.discard(rank)
            self._agree()
        if self.stage >= Stage.ENDING:
            self._finish_if_clean()
            return
        hint = "Check that host. If it was only slow, raise --peer-timeout." if event.silent else ""
        cause = self._cause(v.NODE_LOST, codes.LOST, event.message, rank, hint=hint)
        if rank == HUB and self.stage is Stage.RUNNING:
            # scancel kills the batch script's processes while its TERM is on its way to the ranks.
            self._front_loss = self._front_loss or cause
            self._set("orphaned", min(0.5, self.settings.term_grace / 2))
            return
        self._blame_departures()
        self.ledger.add(cause)
        if rank != HUB:
            self._lose_world()
        saving = roster.running if self.settings.each else self._task_running and rank != 0
        if self.stage is Stage.SAVING and saving:
            self._answered(rank)
        elif not (rank == HUB and self.signum):
            self._end()

    def _launcher_exited(self, event: p.LauncherExited) -> None:
        self._launcher_gone = True
        message = f"{event.name} exited with {event.code}"
        if self.stage is Stage.JOINING:
            hint = "Its own message, above, should say why."
            self._abort(
                Cause(
                    v.SETUP_FAILED,
                    codes.CANNOT_START,
                    f"{message} before all ranks began",
                    hint=hint,
                )
            )
        elif self.stage is Stage.ENDING:
            self._finish_if_clean()
        else:
            self._lost(HUB, p.Lost(f"{message} while the job ran", reachable=True))

    # The end

    def _start_shutdown(self) -> None:
        self.work_over = True
        self._set("stop", self.settings.stop_timeout)

    def _holdout(self) -> str:
        if self._task_running:
            return "the task had not exited"
        if not self.roster.all_ready:
            return self.roster.laggards()[1]
        if self.roster.running:
            return f"the servers on {text.ranks(self.roster.running)} had not stopped"
        return "the stop helper had not exited"

    def _timed_out(self, what: str, setting: str, ranks: list[int]) -> None:
        self._settle_blame()
        self._blame_batches(self._now)
        self._blame_task()
        message = f"{what} {text.duration(getattr(self.settings, setting))}"
        hint = f"If it only needs longer, raise --{setting.replace('_', '-')}."
        self._abort(
            self._cause(
                v.DEADLINE, codes.TIMED_OUT, message, ranks[0] if ranks else None, hint=hint
            )
        )
        if setting == "startup_timeout":
            self._launcher_gone = True  # nobody is waited for twice
            self._finish_if_clean()

    def _abort(self, cause: Cause) -> None:
        is_repeat = cause.kind == v.SETUP_FAILED and self.ledger.has(v.SETUP_FAILED)
        if not is_repeat:  # every rank tends to report the same
            self.ledger.add(cause)
        self._end()

    def _end(self) -> None:
        if self.stage >= Stage.ENDING:
            return
        if self._front_loss:
            self.ledger.add(self._front_loss)
        self._settle_blame()
        self._blame_batches(self._now)
        self._blame_task()
        self.stage, self.work_over = Stage.ENDING, True
        deadline = self._timers.get("stop", self._now + self.settings.stop_timeout)
        self.ends_by = min(self.ends_by, deadline + self.settings.term_grace)
        self._timers = {"clean": self._now + self.settings.term_grace + KILL_WAIT}
        self._unclean = set(self.roster.reachable)
        self.is_stalled = self.ledger.has(v.STALL)
        finalized = self._finalized and all(c.kind == v.TASK_FAILED for c in self.ledger.causes)
        self._order(p.Terminate(max(deadline - self._now, 0), finalized, self.is_stalled))
        self._finish_if_clean()

    def _give_up_on(self, ranks: set[int]) -> None:
        self._unclean -= ranks
        for rank in sorted(ranks):
            self.roster.fates.setdefault(rank, "did not answer")
            self._left.append(f"whatever rank {rank} still runs: it did not answer")

    def _finish_if_clean(self) -> None:
        # Inside a launch, supervisors that are still starting would otherwise find nobody.
        nobody_to_come = self.roster.all_joined or self._in_front or self._launcher_gone
        if self.stage is Stage.ENDING and not self._unclean and nobody_to_come:
            self._finish()

    def _finish(self) -> None:
        self.stage, self._timers = Stage.DONE, {}

    def _set(self, timer: str, delay: float) -> None:
        """Start a timer, unless it runs already."""
        if self.stage < Stage.ENDING:
            self._timers.setdefault(timer, self._now + delay)

    def _order(self, message: Message, rank: int = HUB) -> None:
        self._actions.append((rank, message))

    def _cause(
        self, kind: str, code: int, message: str, rank: int | None, detail: str = "", hint: str = ""
    ) -> Cause:
        if rank is None or rank == HUB:
            return Cause(kind, code, message, None, None, detail, hint)
        return Cause(kind, code, message, rank, self.roster.host(rank), detail, hint)
