"""Drives the rules for a run: events go in at the end of each turn, and orders are carried out."""

import gc
import os
import signal
import socket
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from rankguard_launcher.drivers import plugins
from rankguard_launcher.drivers.hub.inquiries import Inquiries
from rankguard_launcher.drivers.hub.links import Links
from rankguard_launcher.drivers.hub.plugin import HubPlugin
from rankguard_launcher.drivers.steps import Steps
from rankguard_launcher.model import masking, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import HERE, HUB
from rankguard_launcher.model.settings import OFF, Settings
from rankguard_launcher.rules.attempt.attempt import Attempt
from rankguard_launcher.rules.run import regrouping, stages
from rankguard_launcher.rules.run.run import Run
from rankguard_launcher.rules.run.state import Form
from rankguard_launcher.rules.table import Messages
from rankguard_launcher.sinks import store, summary, termination
from rankguard_launcher.sinks.record import Record
from rankguard_launcher.sinks.trace import Trace
from rankguard_launcher.sites import scheduler, slurm
from rankguard_launcher.system.link import Link
from rankguard_launcher.system.runtime import Main

_SUMMARY_WAIT = 0.5  # a launcher may kill us as soon as a rank exits
_OF_HOOKS = ("on_restart", "on_exit", "hook_timeout")
_BETWEEN: dict[type, str] = {  # as `status` says it
    stages.Regrouping: "waiting for hosts",
    stages.TakingOver: "waiting for hosts",
    stages.CheckingHost: "checking a spare host",
    stages.Delaying: "waiting to restart",
}
_NOT_FOR_RULES = (p.Snapshot, p.WorldHeld, p.AdapterFailed, p.LongAtBarrier, p.TimeInMpi)
_ALSO_FOR_RULES = (p.Progress, p.Phases, p.Joined, p.ProcessGroup, p.HardwareEvent)
_ALSO_FOR_OTHERS = (*_NOT_FOR_RULES, *_ALSO_FOR_RULES)


class Hub:
    """A subclass in launch/ says how an attempt's agents come to be."""

    def __init__(
        self,
        runtime: Main,
        settings: Settings,
        command: list[str],
        form: Form,
        earlier: dict[str, Any] | None = None,
    ) -> None:
        """`earlier` is the record as the last hub had it, if this is not the job's first."""
        self.runtime, self.settings, self.loop = runtime, settings, runtime.loop
        self.run = Run(settings, form, self.loop.now)
        self.record = Record(runtime, settings, command, earlier)
        self.links: Links
        self._has_links = False
        self.variables: dict[str, str | None] = {}  # to set or unset for ranks, past the launcher
        self._command, self._secrets = command, masking.Secrets(command, vars(settings))
        self.job: dict[str, Any] = {}  # what others need to finish the record without us
        self.ticket_files = [self.record.path(store.TICKET)]
        self._trace = Trace({"at": self.loop.now, "settings": vars(settings), "form": vars(form)})
        self.inquiries: Inquiries
        self._steps = Steps(self.loop, self._step, HUB)
        self._master_addr = ""
        self._is_hurried = False
        self._runs_command = self._is_cancelled = False  # a host's check, or --on-restart
        self.plugins: dict[str, HubPlugin] = {}
        for row, kind in plugins.of_hub(settings).items():
            self.plugins[row] = kind(self)

    @property
    def code(self) -> int:
        return self.run.attempt.verdict().code

    def fresh_key(self) -> bytes:
        return os.urandom(32)

    async def launch(self) -> None:
        raise NotImplementedError

    def all_have_joined(self) -> None:
        gc.freeze()  # or a collection would walk every rank's objects just as one fails
        members = self.run.attempt.roster.members
        self.record.note_placement({rank: member.host for rank, member in members.items()})
        self.record.keep(store.TRACE, self._trace.snapshot())

    def dismissed(self) -> None:
        """The ranks have the exit code."""

    async def sweep(self, order: p.Sweep) -> list[str]:
        raise NotImplementedError

    async def check_host(self, order: stages.CheckHost, is_called_off: Callable[[], object]) -> str:
        raise NotImplementedError

    async def serve(self) -> int:
        """Returns the job's code."""
        self.runtime.listen(self.post)
        self.loop.start(self.prepare())
        await self.loop.until(lambda: isinstance(self.run.stage, stages.Done))
        return self.code

    async def prepare(self) -> None:
        for plugin in self.plugins.values():
            await plugin.prepare()
        self.post(stages.Prepared())

    def close(self) -> None:
        """Another process is to be the hub."""
        if self._has_links:
            self.links.hang_up_on_all()
            self.links.close()
        self._has_links = False
        self.record.close()

    async def withdraw(self) -> None:
        """After that, if this hub has had no attempt: its job never was."""
        for plugin in self.plugins.values():
            await plugin.withdraw()
        await self.record.withdraw()

    def post(self, event: p.Message, rank: int = HUB) -> None:
        self._steps.post(self._secrets.hide_in(event), rank)

    def _step(self, events: Messages) -> float:
        events = [
            e for e in events if type(e[1]) not in _ALSO_FOR_OTHERS or not self._take_aside(*e)
        ]
        # A diagnosis that the last answer has brought goes before the events that end the attempt.
        events = self._steps.events + events
        self._steps.events.clear()
        if self._has_links and self.run.contact.ping_at <= self.loop.now:
            self.run.contact.kernels_answer = self.links.are_acknowledged()
        events, orders = self.run.step(self.loop.now, events)
        with self.loop.only_watching():
            self._trace.add(self.loop.now, events, orders)
        for rank, order in orders:
            if rank == HERE or isinstance(order, (p.Say, p.Diagnose)):
                self._do(order)
            elif self._has_links:
                self._send(rank, order)
        if self._has_links:
            self.links.flush()
        self._name_the_time()
        return self.run.deadline

    def _take_aside(self, rank: int, event: p.Message) -> bool:
        """What the record and plugins want of an event. True if the rules have no use for it."""
        if isinstance(event, p.Snapshot):
            self.inquiries.hear(rank, event)
        elif isinstance(event, p.AdapterFailed):
            self.record.note_adapter_failure(event.library, event.why)
        elif isinstance(event, p.HardwareEvent):
            self.record.note_hardware(event.replace(host=self.run.attempt.roster.host(rank) or ""))
        elif isinstance(event, p.Phases):
            self.record.timeline.set_phases(self.record.now(), rank, event.names)
            self.record.write_soon()
        elif not isinstance(event, p.Joined):
            for plugin in self.plugins.values():
                plugin.hear(rank, event)
        elif rank == 0:
            self.record.fields.update(scheduler.record_fields(event.slurm_job), ranks=event.size)
        return isinstance(event, _NOT_FOR_RULES)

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
            case p.Deliver(signal.SIGTERM) if not self.run.attempt.is_ending:
                self.inquiries.keep_stacks_before_term()  # agents answer that first
            case p.Paused(paused):
                self.loop.paused = paused
            case p.Exit():
                self.loop.soon(self.dismissed)
            case p.VerdictSoFar():
                self.runtime.notes.add(so_far=order.values())
        if self.run.form.in_front and isinstance(order, p.FreezeStep | p.VerdictSoFar):
            self.runtime.notes.add(patience=self.settings.checkpoint_timeout)  # ranks may save
        self.links.send(rank, order)

    def _do(self, order: p.Message) -> None:
        match order:
            case p.Say(message):
                self.runtime.say(message)
            case p.Diagnose(purpose):
                self.inquiries.diagnose(purpose, partial(self._post_if_current, self.run.attempt))
            case stages.BeginAttempt(in_place, is_regrouping):
                self._begin(in_place, is_regrouping)
            case stages.AskTimeLeft():
                self.loop.start(self._ask_time_left())
            case stages.RecordCauses(verdict):
                self.record.note(verdict)
            case stages.Sweep():
                self.links.hang_up_on_all()
                self.loop.start(self._sweep(order))
            case stages.EndAttempt(verdict, attempt):
                self._end_attempt(verdict, attempt)
                self.record.write()
                for cause in verdict.causes[:1]:
                    self.runtime.say(summary.headline(cause))
            case stages.CheckHost():
                self.loop.start(self._run_command(self._check_host(order)))
            case stages.CheckSaves():
                self.loop.start(self._run_command(self._check_saves()))
            case stages.RunHook(verdict):
                self.loop.start(self._run_command(self._run_restart_hook(verdict)))
            case stages.CancelCommand():
                self._is_cancelled = True
            case stages.GiveUp(why):
                self.record.fields["no_restart"] = why
            case stages.Record(verdict):
                self.loop.start(self._record(verdict))
            case stages.Requeue(left_early, bad_hosts):
                self.loop.start(self._requeue(left_early, list(bad_hosts)))
            case stages.RequeueNow():
                self._is_hurried = True
            case _:
                raise TypeError(f"nothing carries out {order}")

    def _begin(self, in_place: bool, is_regrouping: bool) -> None:
        self.record.fields.pop("no_restart", None)
        if restarts := self.run.restarts:
            self.record.restart(restarts + 1, self.run.excluded)
            used = self.run.policy.restarts_used(self.run.age)
            which = f"(restart {used} of {self.settings.max_restarts}"
            if (window := self.settings.restart_window) < OFF:
                which += f" within {text.duration(window)}"
            hosts = f"on {text.count(len(self.run.hosts.plan), 'host')}"
            regrouped = hosts if self.run.form.nodes else "as a client has asked"
            self.runtime.say(
                f"starting the ranks again {regrouped if is_regrouping else which + ')'}"
            )
        for plugin in self.plugins.values():
            plugin.attempt_begins()
        if in_place:
            self.job["attempt"] = restarts + 1
        else:
            self._open()
        self.runtime.notes.add(job=self.job, so_far=None)
        self.inquiries = Inquiries(self.loop, self.run.attempt, self.links, self.record)
        if not in_place:
            self.loop.start(self.launch())

    def _end_attempt(self, verdict: v.Verdict, attempt: stages.AttemptSummary) -> None:
        why = attempt.cold_because
        facts: dict[str, Any] = {"hosts": attempt.hosts, "excluded": attempt.excluded}
        facts |= self.record.attempt_so_far(attempt.number, attempt.progress)
        if self.settings.warm and attempt.number > 1:
            facts |= {"warm": not why, "cold_because": why or None}
        reasons = self.run.hosts.excluded.items()
        self.record.fields["left_out"] = {host.partition("#")[0]: why for host, why in reasons}
        self.record.end_attempt(attempt.number, verdict, facts)

    def describe_job(self, attempt: int) -> dict[str, Any]:
        record, others = self.record, self.plugins.values()
        hooks = {name: getattr(self.settings, name) for name in _OF_HOOKS}
        return {
            "id": record.id,
            "attempt": attempt,
            "in_front": self.run.form.in_front,
            "host": socket.gethostname(),
            "records": record.targets,
            "tickets": self.ticket_files,
            "endings": {row: one.note for row, one in self.plugins.items() if one.note},
            "exported": {name: value for one in others for name, value in one.exported.items()},
            "logs": record.fields["log_dir"],
            "flight": record.state_dir and record.path(store.FLIGHT),
            "hooks": hooks | {"claim": record.state_dir and record.path(store.HOOK)},
            "batch_host": (node := slurm.batch_node()) and [node, self.settings.requeue],
        }

    def _open(self) -> None:
        """A fresh key for each launch, so that no agent of the last can join."""
        record, others = self.record, self.plugins.values()
        if self._has_links:
            self.links.close()
        self.job, self._has_links = self.describe_job(self.run.restarts + 1), True
        welcome = self.job | {"settings": vars(self.settings), "command": self._command}
        welcome["variables"] = self.variables | {
            n: v for one in others for n, v in one.variables.items()
        }
        key = self.fresh_key()
        self.links = Links(self.loop, self.settings, key, welcome, self.post, self._answer)
        record.publish_ticket(self.links.ticket)

    def _address_of_rank_0(self, hosts: int) -> str:
        is_here = self.run.attempt.roster.members[0].machine == self.run.form.machine
        return (hosts > 1 and self.links.address_of_rank_0(is_here)) or "127.0.0.1"

    def _name_the_time(self) -> None:
        job = self.run.attempt
        winding_down = job.work_is_over or job.stop.signum or job.stop.is_heeded
        name = "shutdown" if winding_down else "other" if job.roster.all_ready else "startup"
        self.record.timeline.set_background(self.record.now(), name, overrides=job.work_is_over)

    def _post_if_current(self, job: Attempt, event: p.Message) -> None:
        if job is self.run.attempt:
            self.post(event)

    def _answer(self, link: Link, message: p.Message) -> None:
        """A subcommand."""
        match message:
            case p.Query():
                more = {n: v for one in self.plugins.values() for n, v in one.status().items()}
                more |= {"attempt": self.run.restarts + 1, "excluded": self.run.hosts.excluded}
                more["spares"] = [n.partition("#")[0] for n in regrouping.idle_hosts(self.run)]
                more |= (
                    {"stage": _BETWEEN[kind]} if (kind := type(self.run.stage)) in _BETWEEN else {}
                )
                self.inquiries.view(message, lambda view: link.send(view | more))
            case p.Noticed() | p.Signalled():
                self.post(stages.StopCommand())
                self.post(message)
                link.send("done")
            case _ if not any(one.answer(link, message) for one in self.plugins.values()):
                link.send(None)

    # Orders that take a while

    async def _ask_time_left(self) -> None:
        name, job = self.record.fields["scheduler"], self.record.fields["scheduler_job"]
        self.post(stages.TimeLeft(await scheduler.time_left(self.runtime, name, job)))

    async def _sweep(self, order: p.Sweep) -> None:
        self.post(stages.Swept(await self.sweep(order)))

    async def _run_command(self, command: Awaitable[p.Message]) -> None:
        self._runs_command, self._is_cancelled = True, False
        self.post(await command)
        self._runs_command = False

    async def _check_host(self, order: stages.CheckHost) -> p.Message:
        return stages.HostChecked(await self.check_host(order, lambda: self._is_cancelled))

    async def _check_saves(self) -> p.Message:
        answers = [await plugin.check_saves() for plugin in self.plugins.values()]
        return stages.SavesChecked(next((one for one in answers if one is not None), None))

    async def _run_restart_hook(self, verdict: v.Verdict) -> p.Message:
        from rankguard_launcher.sinks import hooks

        facts = self.job, await self.record.written(), self.record.saved_at, verdict.code
        if not self._is_cancelled:
            await hooks.run(self.runtime, "on_restart", *facts, lambda: self._is_cancelled)
        return stages.HookDone()

    async def _record(self, verdict: v.Verdict) -> None:
        """Every process is gone by now, so none can write FINISHED over the true status."""
        if not self.run.attempt.findings.has(v.STALL):
            self.runtime.reader_has_until = self.run.attempt.shutdown_by
        self.record.keep(store.TRACE, self._trace.snapshot())
        await self.loop.until(lambda: not self._runs_command)
        self._end_attempt(verdict, self.run.summary())
        if verdict.causes:  # the job may be requeued, or run again by hand
            await self._check_saves()
            verdict = await self._with_schedulers_reason(verdict)
        document = await self.record.finish(verdict)
        if why := document.get("no_restart"):
            self.runtime.say(text.printable(f"no restart: {why}"))
        if lines := summary.summary(verdict, self.record.saved_at):
            self.runtime.say(lines)
            termination.write(lines)
        for plugin in self.plugins.values():
            corrections = await plugin.finish(self.job, document)
            if any(document.get(name) != value for name, value in corrections.items()):
                document = await self.record.amend(**corrections)
        if self.settings.on_exit:
            from rankguard_launcher.sinks import hooks

            await hooks.on_exit(self.runtime, self.job, document, self.record.saved_at)
        await self.runtime.stderr.finish(_SUMMARY_WAIT)
        self.post(stages.Recorded())

    async def _with_schedulers_reason(self, verdict: v.Verdict) -> v.Verdict:
        first, *later = verdict.causes
        if first.kind != v.SIGNAL or not self.run.attempt.stop.by_slurm:
            return verdict
        why = await slurm.why_signalled(self.runtime, self.record.fields["slurm_job"] or "")
        first = first.replace(message=f"{first.message}: {why}") if why else first
        self._end_attempt(verdict := verdict.replace(causes=(first, *later)), self.run.summary())
        return verdict

    async def _requeue(self, left_early: bool, bad_hosts: list[str]) -> None:
        from rankguard_launcher.drivers.hub import neighbours

        async def await_others() -> bool:
            folder, job = self.settings.state_dir, self.record.fields["scheduler_job"]
            timeout = self.settings.checkpoint_timeout
            return bool(folder) and await neighbours.await_end(
                self.runtime, folder or "", job, timeout, lambda: self._is_hurried
            )

        most = self.settings.requeue
        await scheduler.requeue(self.runtime, most, left_early, await_others, bad_hosts)
        await self.runtime.stderr.finish(_SUMMARY_WAIT)
        self.post(stages.RequeueSettled())
