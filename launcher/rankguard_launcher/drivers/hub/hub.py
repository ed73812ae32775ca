"""Drives the rules for a run: events go in at the end of each turn, and orders are carried out."""

import gc
import os
import signal
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

from rankguard_launcher.drivers.hub.holding import Holding
from rankguard_launcher.drivers.hub.inquiries import Inquiries
from rankguard_launcher.drivers.hub.links import Links
from rankguard_launcher.model import masking, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import HERE, HUB
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.job.attempt import Job
from rankguard_launcher.rules.run import stages
from rankguard_launcher.rules.run.run import Run
from rankguard_launcher.rules.run.state import Form
from rankguard_launcher.rules.table import Messages
from rankguard_launcher.sinks import mlflow, store, summary, termination, wandb
from rankguard_launcher.sinks.record import Record
from rankguard_launcher.sinks.timeline import timestamp
from rankguard_launcher.sinks.trace import Trace
from rankguard_launcher.sites import scheduler, slurm
from rankguard_launcher.system.link import Link
from rankguard_launcher.system.loop import Alarm
from rankguard_launcher.system.runtime import Runtime

_SUMMARY_WAIT = 0.5  # a launcher may kill us as soon as a rank exits
_OF_HOOKS = ("on_restart", "on_exit", "hook_timeout")
_OF_RECORD = (p.Snapshot, p.Held, p.Progress, p.Phases, p.Joined, p.Grouped)


class Hub:
    """Its forms, Front, Inside and Chair, say how an attempt's supervisors come to be."""

    def __init__(
        self, runtime: Runtime, settings: Settings, command: list[str], form: Form
    ) -> None:
        self.runtime, self.settings, self.loop = runtime, settings, runtime.loop
        self.run = Run(settings, form, self.loop.now)
        self.record = Record(runtime, settings, command)
        self.links: Links
        self.variables: dict[str, str] = {}  # for ranks, past a launcher that must not see them
        self._command, self._secrets = command, masking.Secrets(command, vars(settings))
        self._job: dict[str, Any] = {}
        self._tracker = mlflow.Tracker(runtime, self.record)
        self._metrics = None
        if settings.metrics:
            from rankguard_launcher.sinks.metrics import Metrics

            self._metrics = Metrics(runtime, settings.metrics, self.record.fields)
        self._trace = Trace({"at": self.loop.now, "settings": vars(settings), "form": vars(form)})
        self._inquiries: Inquiries
        self._holding = Holding(runtime, self.run, self.post)
        self._events: Messages = []
        self._alarm = Alarm(self.loop, lambda: self.loop.soon(self._step))
        self._master_addr = ""
        self._is_hurried = False
        self._kill_errand: Callable[[], object] | None = None  # a host's check, or --on-restart

    def fresh_key(self) -> bytes:
        return os.urandom(32)

    def begin_attempt(self) -> None:
        raise NotImplementedError

    def all_have_joined(self) -> None:
        gc.freeze()  # or a collection would walk every rank's objects just as one fails
        self.record.write()
        self.record.keep(store.TRACE, self._trace.snapshot())

    def dismissed(self) -> None:
        """The ranks have the exit code."""

    def sweep(self, is_whole: bool, grace: float) -> None:
        raise NotImplementedError

    def vet(self, host: str, done: Callable[[str], object]) -> Callable[[], object]:
        raise NotImplementedError

    async def serve(self) -> int:
        """Returns the job's code."""
        self.runtime.listen(self.post)
        if self.settings.mlflow:
            self._tracker.start(lambda: self.post(stages.Prepared()))
        else:
            self.post(stages.Prepared())
        await self.loop.until(lambda: isinstance(self.run.stage, stages.Done))
        return self.run.job.verdict().code

    def post(self, event: p.Message, rank: int = HUB) -> None:
        if not self._events:
            self.loop.soon(self._step)
        self._events.append((rank, self._secrets.hide_in(event)))

    def _step(self) -> None:
        # A diagnosis that the last answer brings is added meanwhile, and goes in with this turn's.
        events = [
            e for e in self._events if type(e[1]) not in _OF_RECORD or not self._take_aside(*e)
        ]
        self._events = []
        if self._job and self.run.contact.beat_at <= self.loop.now:
            self.run.contact.kernels_answer = self.links.are_acknowledged()
        events, orders = self.run.step(self.loop.now, events)
        with self.loop.only_watching():
            self._trace.add(self.loop.now, events, orders)
        for rank, order in orders:
            if rank == HERE or isinstance(order, (p.Say, p.Diagnose)):
                self._do(order)
            elif self._job:
                self._send(rank, order)
        if self._job:
            self.links.flush()
        self._name_the_time()
        self._alarm.set(self.run.deadline)

    def _take_aside(self, rank: int, event: p.Message) -> bool:
        """What the record wants of an event. True if the rules have no use for it."""
        if isinstance(event, p.Snapshot):
            self._inquiries.hear(rank, event)
            return True
        if isinstance(event, p.Held):
            self._holding.hear(event)
            return True
        if isinstance(event, p.Progress):
            if self._metrics and event.step is not None:
                self._metrics.hear(event.step)
        elif isinstance(event, p.Phases):
            self.record.timeline.set_phases(self.record.now(), rank, event.names)
            self.record.write_soon()
        elif isinstance(event, p.Grouped):
            self._inquiries.begin_pacing()
        elif rank == 0 and isinstance(event, p.Joined):
            self.record.fields.update(scheduler.record_fields(event.slurm_job), ranks=event.size)
        return False

    def _send(self, rank: int, order: p.Message) -> None:
        match order:
            case p.HangUp():
                self.links.hang_up(rank)
                return
            case p.Start():
                if rank == 0:
                    self._master_addr = order.master_addr or self._address_of_rank_0(order.hosts)
                    self.loop.soon(self.all_have_joined)
                order = order.replace(master_addr=self._master_addr)
            case p.Deliver(signal.SIGTERM) if not self.run.job.is_ending:
                self._inquiries.keep_parting_stacks()  # supervisors answer that first
            case p.Paused(paused):
                self.loop.paused = paused
            case p.Exit():
                self.loop.soon(self.dismissed)
            case p.VerdictSoFar():
                self.runtime.guard.note(so_far=order.values())
        if self.run.form.in_front and isinstance(order, p.Freeze | p.VerdictSoFar):
            self.runtime.guard.note(patience=self.settings.checkpoint_timeout)  # ranks may save
        self.links.send(rank, order)

    def _do(self, order: p.Message) -> None:
        match order:
            case p.Say(message):
                self.runtime.say(message)
            case p.Diagnose(purpose):
                self._inquiries.diagnose(purpose, partial(self._post_if_current, self.run.job))
            case stages.BeginAttempt(ranks_stay, is_regrouping):
                self._begin(ranks_stay, is_regrouping)
            case stages.AskTimeLeft():
                self.loop.start(self._ask_time_left())
            case stages.Note(verdict):
                self.record.note(verdict)
            case stages.Sweep(is_whole, grace):
                self.links.hang_up_on_all()
                self.sweep(is_whole, grace)
            case stages.EndAttempt(verdict, attempt):
                self._end_attempt(verdict, attempt)
                self.record.write()
                for cause in verdict.causes[:1]:
                    self.runtime.say(summary.headline(cause))
            case stages.Vet(host):
                self._kill_errand = self.vet(
                    host, lambda why: self._errand_ends(stages.Vetted(why))
                )
            case stages.Announce(verdict):
                self.loop.start(self._announce(verdict))
            case stages.Abandon():
                if self._kill_errand:
                    self._kill_errand()
            case stages.GiveUp(why):
                self.record.fields["no_restart"] = why
            case stages.Record(verdict):
                self.loop.start(self._record(verdict))
            case stages.Requeue(left_early):
                self.loop.start(self._requeue(left_early))
            case stages.Hurry():
                self._is_hurried = True
            case _:
                raise TypeError(f"nothing carries out {order}")

    def _begin(self, ranks_stay: bool, is_regrouping: bool) -> None:
        if restarts := self.run.restarts:
            self.record.restart()
            which = f"restart {restarts - self.run.regroupings} of {self.settings.max_restarts}"
            hosts = f"on {text.count(len(self.run.hosts.plan), 'host')}"
            which = which if not is_regrouping else hosts if self.run.form.nodes else "as asked"
            self.runtime.say(f"starting a fresh world: {which}")
        if ranks_stay:
            self._job["attempt"] = restarts + 1
        else:
            self._open()
        self.runtime.guard.note(job=self._job, so_far=None)
        self._inquiries = Inquiries(self.loop, self.run.job, self.links, self.record)
        if self._metrics:
            self._metrics.begin(restarts, lambda: self.run.job.headway.span)
        if not ranks_stay:
            self.begin_attempt()

    def _end_attempt(self, verdict: v.Verdict, attempt: stages.Attempt) -> None:
        ahead, why = self.record.now() - self.loop.now, attempt.cold_because
        first, last = [timestamp(at + ahead) for at in attempt.progress] or (None, None)
        facts: dict[str, Any] = {"hosts": attempt.hosts, "excluded": attempt.excluded}
        facts |= {"first_progress_at": first, "last_progress_at": last}
        if self.settings.warm and attempt.number > 1:
            facts |= {"warm": not why, "cold_because": why or None}
        self.record.end_attempt(attempt.number, verdict, facts)

    def _errand_ends(self, event: p.Message) -> None:
        self._kill_errand = None
        self.post(event)

    def _open(self) -> None:
        """A fresh key for each launch, so that no supervisor of the last can join."""
        record = self.record
        self._tracker.abandon_start()
        if self._job:
            self.links.close()
        self._job = {
            "id": record.id,
            "attempt": self.run.restarts + 1,
            "in_front": self.run.form.in_front,
            "host": socket.gethostname(),
            "records": record.targets,
            "ticket_file": record.path(store.TICKET),
            # The run that MLFLOW_RUN_ID is to name, unless it names one of the user's own.
            "run_id": None if os.environ.get("MLFLOW_RUN_ID") else record.fields["mlflow_run"],
            "tracking": self._tracker.run,
            "wandb": self.settings.wandb and record.path(store.WANDB),
            "metrics": self.settings.metrics,
            "logs": record.fields["log_dir"],
            "flight": record.state_dir and record.path(store.FLIGHT),
            "hooks": {name: getattr(self.settings, name) for name in _OF_HOOKS},
        }
        self._job["hooks"]["claim"] = record.state_dir and record.path(store.HOOK)
        welcome = self._job | {"settings": vars(self.settings), "command": self._command}
        welcome["variables"] = self.variables | self._tracker.variables | wandb.variables(self._job)
        key = self.fresh_key()
        self.links = Links(self.loop, self.settings, key, welcome, self.post, self._answer)
        record.publish_ticket(self.links.ticket)

    def _address_of_rank_0(self, hosts: int) -> str:
        is_here = self.run.job.roster.members[0].machine == self.run.form.machine
        return (hosts > 1 and self.links.address_of_rank_0(is_here)) or "127.0.0.1"

    def _name_the_time(self) -> None:
        job = self.run.job
        winding_down = job.work_is_over or job.stop.signum or job.stop.is_heeded
        name = "shutdown" if winding_down else "other" if job.roster.all_ready else "startup"
        self.record.timeline.set_background(self.record.now(), name, overrides=job.work_is_over)

    def _post_if_current(self, job: Job, event: p.Message) -> None:
        if job is self.run.job:
            self.post(event)

    def _answer(self, link: Link, message: p.Message) -> None:
        """A subcommand."""
        match message:
            case p.Query():
                self._inquiries.view(message, link.send)
            case p.Locate():
                self._holding.locate(link, message)
            case p.Noticed() | p.Signalled():
                self.post(stages.StopCommand())
                self.post(message)
                link.send("done")

    # Orders that take a while

    async def _ask_time_left(self) -> None:
        name, job = self.record.fields["scheduler"], self.record.fields["scheduler_job"]
        self.post(stages.TimeLeft(await scheduler.time_left(self.runtime, name, job)))

    async def _announce(self, verdict: v.Verdict) -> None:
        from rankguard_launcher.sinks.hooks import Hook

        stage, document = self.run.stage, await self.record.written()
        if self.run.stage is stage:
            hook = Hook("on_restart", self._job, document, self.record.saved_at, verdict.code)
            self._kill_errand = hook.start(
                self.runtime, partial(self._errand_ends, stages.Announced())
            )

    async def _record(self, verdict: v.Verdict) -> None:
        """Every process is gone by now, so none can write FINISHED over the true status."""
        if not self.run.job.findings.has(v.STALL):
            self.runtime.reader_has_until = self.run.job.shutdown_by
        self.record.keep(store.TRACE, self._trace.snapshot())
        await self.loop.until(lambda: not self._kill_errand)
        self._end_attempt(verdict, self.run.attempt())
        document = await self.record.finish(verdict)
        if why := document.get("no_restart"):
            self.runtime.say(text.printable(f"no restart: {why}"))
        if lines := summary.summary(verdict, self.record.saved_at):
            self.runtime.say(lines)
            termination.write(lines)
        if self._metrics:
            await self._metrics.finish()
        await self._tracker.end(document, self._job)
        if self.settings.wandb:
            await wandb.end(self.runtime, document, self._job)
        if self.settings.on_exit:
            from rankguard_launcher.sinks.hooks import Hook

            await Hook("on_exit", self._job, document, self.record.saved_at, verdict.code).run_once(
                self.runtime
            )
        await self.runtime.stderr.finish(_SUMMARY_WAIT)
        self.post(stages.Recorded())

    async def _requeue(self, left_early: bool) -> None:
        from rankguard_launcher.drivers.hub import neighbours

        async def await_others() -> bool:
            folder, job = self.settings.state_dir, self.record.fields["slurm_job"]
            timeout = self.settings.checkpoint_timeout
            return bool(folder) and await neighbours.await_end(
                self.runtime, folder or "", job, timeout, lambda: self._is_hurried
            )

        most, bad_hosts = self.settings.requeue, list(self.run.hosts.excluded)
        await slurm.requeue(self.runtime, most, left_early, await_others, bad_hosts)
        await self.runtime.stderr.finish(_SUMMARY_WAIT)
        self.post(stages.RequeueSettled())
