"""The record of a job, kept current without ever making the job wait. See docs/record.md."""

import contextlib
import functools
import os
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rankguard_launcher.model import masking
from rankguard_launcher.model.protocol import Cause, HardwareEvent
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.model.text import ranges
from rankguard_launcher.model.verdict import Verdict
from rankguard_launcher.sinks import pruning, store
from rankguard_launcher.sinks.timeline import Timeline, epoch_of, timestamp
from rankguard_launcher.sites import scheduler, tickets
from rankguard_launcher.system import files, procfs
from rankguard_launcher.system.background import Background
from rankguard_launcher.system.loop import Loop, Timer
from rankguard_launcher.system.runtime import Runtime

_PHASE_DELAY = 1.0  # changes of phase are written at most this often
_WRITE_WAIT = 5.0
_PRUNE_WAIT = 0.5  # at the job's end. What is left then is for the next job
_OCCASIONS_KEPT, _HARDWARE_KEPT = 3, 500
_OF_A_HUB = ("host", "status", "exit_code", "finished_at", "phases", "phases_omitted", "seconds")


def describe(cause: Cause) -> dict[str, Any]:
    fields = {"kind": cause.kind, "rank": cause.rank, "host": cause.host, "message": cause.message}
    return fields | {name: text for name in ("detail", "hint") if (text := getattr(cause, name))}


def _process_age() -> float:
    guard = procfs.find(os.getppid())  # or the thin parent that has started this agent
    now = time.clock_gettime(time.CLOCK_BOOTTIME)
    # If a script ran for a while and then exec'd us, its time is not ours.
    age = now - guard.started / os.sysconf("SC_CLK_TCK") if guard else 0
    return age if 0 < age < 1 else 0


class _Copy:
    """A place for the record. Each has its own thread, so one that hangs holds up no other."""

    def __init__(self, loop: Loop, path: str, on_idle: Callable[[], object]) -> None:
        self.file, self.background = store.destination(path), Background(loop)
        self.background.on_idle = on_idle
        self.saved: dict[str, Any] | None = None  # the document that was last tried


class Record:
    def __init__(
        self,
        runtime: Runtime,
        settings: Settings,
        command: list[str],
        earlier: dict[str, Any] | None = None,
    ) -> None:
        """`earlier` is as an earlier hub of this job has left it."""
        self._runtime, self.state_dir = runtime, settings.state_dir
        self._offset = time.time() - time.monotonic()  # so that a step of the clock changes nothing
        started = epoch_of(earlier["started_at"]) if earlier else self.now() - _process_age()
        self.id, self.is_closed = earlier["id"] if earlier else store.new_id(started), False
        self.timeline = Timeline(started)
        self.targets = [self.path(store.RECORD)] if settings.state_dir else []
        self.targets += [settings.report] if settings.report else []
        self.fields: dict[str, Any] = {
            "format": store.FORMAT,
            "id": self.id,
            "status": "RUNNING",
            "exit_code": None,
            "cause": None,
            "later_causes": [],
            "later_causes_omitted": 0,
            "started_at": timestamp(started),
            "finished_at": None,
            "command": masking.command(command),
            "host": socket.gethostname(),
            "ranks": None,
            **scheduler.record_fields(),
            "mlflow_run": None,
            "left_running": [],
            "attempts": [],
            "attempt": 1,
            "excluded": [],
            "slow_ranks": [],
            "hardware": [],
            "log_dir": settings.log_dir and os.path.join(settings.log_dir, self.id),
        }
        if settings.hub_may_move:
            self.fields["host_may_change"] = True
        if earlier:
            self.timeline.resume(earlier, self.now())
            self.fields |= {name: value for name, value in earlier.items() if name not in _OF_A_HUB}
        self._stacks: list[str] = []
        self._attempt_started = started
        self._told_of_attempt: dict[str, Any] = {}  # by that hub
        self._copies = [_Copy(runtime.loop, target, self._warn) for target in self.targets]
        self._late: list[_Copy] = []  # those that did not answer the latest wait
        self._problem: str | None = None
        self._warned = False
        self._document: dict[str, Any] = {}
        self._for_hosts: dict[str, Any] = {}
        self._fields_copied: object = None
        self._timer = Timer()
        self._in_state_dir(store.prepare)
        self.write()
        self._in_state_dir(lambda folder: self._prune_one(pruning.steps(folder)))

    def now(self) -> float:
        return time.monotonic() + self._offset

    def path(self, suffix: str) -> str:
        return store.path(self.state_dir or "", self.id, suffix)

    @property
    def saved_at(self) -> str:
        """A file from which the record can be read as it now is, or the empty string."""
        current = (c for c in self._copies if c.file.is_current and c not in self._late)
        return ["", *(copy.file.path for copy in current)][-1]

    def publish_ticket(self, ticket: str) -> None:
        self._in_state_dir(lambda _: tickets.publish(self.path(store.TICKET), ticket))

    def keep_stacks(self, occasion: str, text: str) -> None:
        self._stacks = [*self._stacks, f"# {timestamp(self.now())}, at {occasion}\n{text}"]
        del self._stacks[:-_OCCASIONS_KEPT]
        self.fields["stacks"] = self.path(store.STACKS) if self.state_dir else None
        self.keep(store.STACKS, functools.partial("".join, self._stacks))
        self.write()

    def note_placement(self, hosts: Mapping[int, str]) -> None:
        """The host of each rank."""
        ranks = defaultdict(list)
        for rank, host in sorted(hosts.items()):
            ranks[host].append(rank)
        self.fields["placement"] = {host: ranges(own, len(own)) for host, own in ranks.items()}
        self.write()

    def note_flight_recorder(self) -> None:
        self.fields["flight_recorder"] = self.path(store.FLIGHT)
        self.write()

    def note_waits(self, waits: list[dict[str, Any]], cycle: list[int]) -> None:
        self.fields.update(waits=waits, deadlock=cycle, waits_in_attempt=self.fields["attempt"])
        self.write()

    def note_adapter_failure(self, library: str, why: str) -> None:
        if library not in (known := self.fields.get("adapter_problems", {})):
            self.fields["adapter_problems"] = known | {library: why}
            self.write()

    def note_slow_ranks(self, slow: list[dict[str, Any]]) -> None:
        """A rank that has been slow stays, with its latest ratio."""
        if slow:
            by_rank = {entry["rank"]: entry for entry in (*self.fields["slow_ranks"], *slow)}
            self.fields["slow_ranks"] = [by_rank[rank] for rank in sorted(by_rank)]
            self.write()

    def note_hardware(self, event: HardwareEvent) -> None:
        """An event that repeats within an attempt is kept once."""
        entry, known = vars(event) | {"attempt": self.fields["attempt"]}, self.fields["hardware"]
        if not any(entry.items() <= other.items() for other in known):
            entry["at"] = timestamp(self.now())
            self.fields["hardware"] = [*known, entry][-_HARDWARE_KEPT:]
            self.write()

    def keep(self, suffix: str, text: Callable[[], str]) -> None:
        """A file beside the record, which a job can do without. Its text is made off the loop."""

        def write(_: str) -> None:
            with contextlib.suppress(OSError):
                files.replace(self.path(suffix), text())

        self._in_state_dir(write)

    def note(self, verdict: Verdict) -> None:
        """Write the causes so far, in case we are killed before the end."""
        later = [describe(cause) for cause in verdict.causes]
        first = later.pop(0) if later else None
        self.fields.update(cause=first, later_causes=later, later_causes_omitted=verdict.omitted)
        self.write()

    def attempt_so_far(self, number: int, progress: Sequence[float]) -> dict[str, Any]:
        """`progress` is its first and its last, by the loop's clock, if it has made any."""
        if self._told_of_attempt.get("number") == number:
            return self._told_of_attempt
        ahead = self.now() - self._runtime.loop.now
        first, last = [timestamp(at + ahead) for at in progress] or (None, None)
        times = {"first_progress_at": first, "last_progress_at": last}
        return {"number": number, "started_at": timestamp(self._attempt_started)} | times

    def resume_attempt(self, so_far: dict[str, Any], number: int) -> None:
        """The attempt that an earlier hub began."""
        self._told_of_attempt = so_far
        if attempts := self.fields["attempts"][: number - 1]:
            self._attempt_started = epoch_of(attempts[-1]["finished_at"])

    def note_saves(self, **facts: Any) -> None:
        """Of the attempt that has ended last."""
        *earlier, last = self.fields["attempts"]
        self.fields["attempts"] = [*earlier, last | facts]
        self.write()

    def copy_for_hosts(self) -> dict[str, Any]:
        """Its times are of its last change other than a phase's, since phases change often."""
        if self.fields != self._fields_copied:
            self._fields_copied, self._for_hosts = dict(self.fields), self._document | self.fields
        return self._document if self._document["finished_at"] else self._for_hosts

    def end_attempt(self, number: int, verdict: Verdict, facts: dict[str, Any]) -> None:
        """A second call for one attempt changes only how it ended."""
        self.timeline.close_phases(self.now())
        attempts, times = self.fields["attempts"], {"finished_at": timestamp(self.now())}
        attempt = (attempts[number - 1] if len(attempts) == number else facts | times) | {
            "status": verdict.status,
            "exit_code": verdict.code,
            "cause": describe(verdict.causes[0]) if verdict.causes else None,
        }
        attempt |= {"gpus_are_well": True} if verdict.gpus_are_well else {}
        self.fields["attempts"] = [*attempts[: number - 1], attempt]

    def restart(self, number: int, excluded: list[str]) -> None:
        self._attempt_started = self.now()
        self.fields.update(attempt=number, excluded=excluded)
        self.fields.update(cause=None, later_causes=[], later_causes_omitted=0)
        self.write()

    async def finish(self, verdict: Verdict) -> dict[str, Any]:
        self.fields.update(status=verdict.status, exit_code=verdict.code, left_running=verdict.left)
        self.note(verdict)
        self._in_state_dir(lambda _: tickets.withdraw(self.path(store.TICKET)))
        return await self.written()

    def close(self) -> None:
        """Another hub writes it from now on."""
        self.is_closed = True

    async def withdraw(self) -> None:
        def remove(_: str) -> None:
            tickets.withdraw(self.path(store.TICKET))
            os.unlink(self.path(store.RECORD))

        self._in_state_dir(remove)
        await self._await_writes()

    async def written(self) -> dict[str, Any]:
        await self._await_writes()
        return self._document

    async def amend(self, **fields: Any) -> dict[str, Any]:
        """Correct a finished record."""
        self._document = self._document | fields
        self._save_copies()
        return await self.written()

    def write_soon(self) -> None:
        if not self._timer.callback:
            self.write()
            self._timer = self._runtime.loop.later(_PHASE_DELAY, self._write_if_changed)

    def write(self) -> None:
        now = self.now()
        self._document = self.fields | {
            "finished_at": None if self.fields["status"] == "RUNNING" else timestamp(now),
            "phases": self.timeline.phases(),
            "phases_omitted": self.timeline.omitted,
            "seconds": self.timeline.seconds(now),
        }
        self._save_copies()

    async def _await_writes(self) -> None:
        def mark(copy: _Copy) -> None:
            copy.background.do(lambda: loop.from_thread(lambda: late.remove(copy)))

        loop, late = self._runtime.loop, list(self._copies)
        self._late = late
        for copy in self._copies:
            mark(copy)
        if not await loop.until(lambda: not late, _WRITE_WAIT):
            self._problem = self._problem or f"{late[0].file.path} does not answer"
        elif self.state_dir:
            await self._copies[0].background.finish(_PRUNE_WAIT)
        self._warn()

    def _write_if_changed(self) -> None:
        self._timer.cancel()
        if self._document["phases"] != self.timeline.phases():
            self.write_soon()

    def _save_copies(self) -> None:
        for copy in () if self.is_closed else self._copies:
            copy.background.do(functools.partial(self._save, copy))

    def _save(self, copy: _Copy) -> None:
        document = self._document  # only the latest matters
        if document is not copy.saved:
            self._try(functools.partial(store.save, copy.file, document), copy.file.path)
            copy.saved = document

    def _prune_one(self, steps: Iterator[str]) -> None:
        """Each goes to the back of the queue, so no write waits for more than one."""
        if next(steps, None):
            self._in_state_dir(lambda _: self._prune_one(steps))

    def _in_state_dir(self, chore: Callable[[str], object]) -> None:
        if folder := self.state_dir:
            self._copies[0].background.do(lambda: self._try(lambda: chore(folder), folder))

    def _try(self, chore: Callable[[], object], where: str) -> None:
        try:
            chore()
        except OSError as error:
            self._problem = self._problem or f"{where}: {error.strerror or error}"

    def _warn(self) -> None:
        if self._problem and not self._warned:
            self._warned = True
            self._runtime.say(f"cannot write the job's record ({self._problem}); the job goes on")
