"""The rules for one host of a job that has one command on each host.

The host starts its ranks when the hub says so, and exits with the job's code. Signals go to its
ranks, whose own rules know what to do even if the hub is lost. With restarts, a host that has lost
the hub ends its ranks, and then looks for one: see election.py.
"""

import signal
from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import Any, TypeVar

from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.data import Data
from rankguard_launcher.model.protocol import HERE, HUB, Message
from rankguard_launcher.model.settings import OFF, Settings
from rankguard_launcher.rules.run.contact import WARN_AFTER, silence
from rankguard_launcher.rules.table import Messages, Stages, Table, nothing

E = TypeVar("E", bound=Message)

_VERDICT_WAIT = 10  # after a signal, once the ranks have gone
_FAREWELL_WAIT = 2  # after a signal, for the hub to let a host with no ranks go
_SWEEP_GRACE = 0.4
_OF_EACH_HOST = ("spare", "node_rank", "nproc_per_node", "interface", "state_dir")


class Connected(Data):
    """The command carries out the hub's orders."""


class Alone(Data):
    """The hub is lost, and the ranks end by themselves, after any save."""


class Sweeping(Data):
    """The command ends any process that is left on its host."""


class Done(Data):
    """The command exits, or looks for a new hub."""

    code: int
    words: str = ""  # for the user
    has_lost_hub: bool = False  # with restarts. If it finds no other, it exits with those
    moved_to: Any = None  # the address of the hub, which we have yet to call


Stage = Connected | Alone | Sweeping | Done


class Disconnected(Message):
    """The other end has closed the connection."""


class AllGone(Message):
    """No process of the job is left here."""


class TimeUp(Message):
    pass


class SignalRanks(Message):
    signum: int
    by_slurm: bool = False  # so only if Slurm does not
    only_one: bool = False  # which tells the others


class AllowTime(Message):
    """If this process is killed, its guard gives the ranks this long."""

    seconds: float


class Host:
    def __init__(self, settings: Settings, now: float) -> None:
        self.settings, self.job_id, self.hub_host = settings, "", ""  # the hub's, once admitted
        self.state: p.JobState | None = None
        self.code: int | None = None  # of the last launch's ranks, once there has been one
        self._now = now
        self._orders: Messages = []
        self.connect(now)

    def connect(self, now: float, has_hub: bool = False) -> None:
        """With `has_hub`, the hub is in this very process, and cannot fall silent."""
        self.stage: Stage = Connected()
        self.signum, self.is_admitted, self._has_hub = 0, False, has_hub
        self.ranks_run = self._anything_runs = self._is_sweeping = False
        self.is_orphaned = self.is_hub_gone = self._has_lost_hub = False
        self._heard_at, self._was_cut_off_at, self._goes_at = now, -inf, inf
        self._hung_up_on_at, self._warned_of = inf, -inf
        self._notices: list[int] = []  # for the next launch
        self._last_word: p.JobOver | p.JobMoved | None = None
        self._hub_address: Any = None

    def standing(self, own: str, address: Any) -> p.Standing:
        """For a host that asks, while this one is in no election itself."""
        state, is_connected = self.state, isinstance(self.stage, Connected)
        hub = (address if self._has_hub else self._hub_address) if is_connected else None
        version = state.version if state and not self._last_word else []  # then it is no rival
        standing = p.Standing(own, version, [], hub, self._has_hub)
        return standing.replace(is_leaving=bool(self.signum or self.is_orphaned or self._last_word))

    def step(self, now: float, events: Sequence[tuple[int, Message]] = ()) -> Messages:
        """Each event is from the HUB or from HERE, and each order is for one of the two."""
        self._now = now
        for source, event in events:
            if source == HUB and isinstance(self.stage, Connected):
                self._note_silence()
                self._heard_at = now
            TABLE.rule(event, source, self.stage)(self, event)
        if self._warns_at <= now:
            self._warned_of = self._heard_at
            self.do(p.Say(silence(self.hub_host, self.settings)))
        while self._stage_ends <= now:
            TABLE.rule(TimeUp(), HERE, self.stage)(self, TimeUp())
        orders, self._orders = self._orders, []
        return orders

    @property
    def deadline(self) -> float:
        return min(self._warns_at, self._stage_ends)

    @property
    def _warns_at(self) -> float:
        may_be_silent = isinstance(self.stage, Connected) and self.is_admitted and not self._has_hub
        is_before_loss = WARN_AFTER < self.settings.peer_timeout < OFF
        is_due = may_be_silent and is_before_loss and self._warned_of < self._heard_at
        return self._heard_at + WARN_AFTER if is_due else inf

    @property
    def _stage_ends(self) -> float:
        """Later than the hub's own, so that it has its view of a partition first."""
        times = self.settings
        most = times.peer_timeout + times.checkpoint_timeout + times.stop_timeout
        ranks_are_gone_by = self._heard_at + most + 2 * times.cut_off_time
        if isinstance(self.stage, Connected) and not self._has_hub:
            silent_at = self._heard_at + times.peer_timeout + 3 * times.ping_interval
            return min(ranks_are_gone_by if self.ranks_run else silent_at, self._goes_at)
        # Ranks see a hub's death too. If they go on, it was only a proxy that hung up.
        goes_on = self._hung_up_on_at < inf and self.ranks_run
        if not isinstance(self.stage, Alone) or goes_on or self._is_sweeping:
            return inf
        return ranks_are_gone_by if self._anything_runs and not self._last_word else self._now

    def do(self, order: Message) -> None:
        self._orders.append((HERE, order))

    def report(self, event: Message) -> None:
        if isinstance(self.stage, Connected):
            self._orders.append((HUB, event))

    # What the hub says

    def note_admission(self, order: p.HostAdmitted) -> None:
        own = {name: getattr(self.settings, name) for name in _OF_EACH_HOST}
        self.settings, self.job_id = Settings(**order.settings | own), order.job_id
        self.hub_host, self.is_admitted = order.host, True
        self._hub_address = order.address

    def note_state(self, order: p.JobState) -> None:
        self.state = order
        self.report(p.JobStateNoted(order.version))

    def launch(self, order: p.Launch) -> None:
        if self.signum:
            self.disconnect(order)
            return
        self.code, self.ranks_run, self._anything_runs = 0, True, True
        self.allow_no_save(order)
        self.do(order)
        while self._notices:
            self.do(SignalRanks(self._notices.pop(), only_one=True))

    def allow_no_save(self, _: Message) -> None:
        self.do(AllowTime(self.settings.term_grace if self._has_hub else 0))

    def allow_save(self, _: Message) -> None:
        self.do(AllowTime(self.settings.checkpoint_timeout))

    def sweep(self, order: p.Sweep) -> None:
        self._is_sweeping = True
        self.do(order)

    def leave(self, order: p.JobOver | p.JobMoved) -> None:
        self._last_word = order
        self.disconnect(order)

    def disconnect(self, _: Message) -> None:
        self.stage = Alone()
        self.do(p.HangUp())

    def give_up_hub(self, event: TimeUp) -> None:
        """Unless we are leaving, the hub must not take our hanging up for our death."""
        if self._now < self._goes_at:
            self.report(p.HangUp())
            self._has_lost_hub = True
        self.disconnect(event)

    def be_given_up(self, order: p.HangUp) -> None:
        self._has_lost_hub = not order.is_on_purpose
        self.disconnect(order)

    def lose_hub(self, event: Disconnected) -> None:
        """A hub that only gives this host up says so first, which a partition may swallow."""
        self._note_silence()
        self._hung_up_on_at, self._has_lost_hub = self._now, True
        was_in_touch = self._now - self._was_cut_off_at >= self.settings.peer_timeout
        self.is_hub_gone = was_in_touch and self.is_admitted
        self.disconnect(event)

    def _note_silence(self) -> None:
        if self._now - self._heard_at > self.settings.peer_timeout / 2:
            self._was_cut_off_at = self._now

    # What happens here

    def pass_on_signal(self, event: p.Signalled) -> None:
        self.signum = self.signum or event.signum
        self.allow_save(event)
        self.do(p.Paused(False))
        self.do(SignalRanks(event.signum, event.by_slurm))
        self.do(SignalRanks(signal.SIGCONT))
        # The hub may have just left the job to this host, which must then finish the record.
        may_be_last = bool(self.state) and not self._has_hub
        if may_be_last:
            self.report(p.HostLeaving(self.ranks_run))
        if not self.ranks_run:
            self._goes_at = min(self._goes_at, self._now + _FAREWELL_WAIT * may_be_last)

    def pass_on_notice(self, event: p.Noticed) -> None:
        if event.signum and self.ranks_run:
            self.do(SignalRanks(event.signum, event.by_slurm, only_one=True))
        elif event.signum:
            self._notices.append(event.signum)

    def relay(self, event: p.Relay) -> None:
        self.do(SignalRanks(event.signum, event.by_slurm))

    def pause(self, event: p.Paused) -> None:
        self.do(SignalRanks(signal.SIGTSTP if event.paused else signal.SIGCONT, only_one=True))

    def kill_with_guard(self, event: p.Lost) -> None:
        """Whoever killed the guard meant to kill all of this host's part."""
        self.is_orphaned = True
        self.do(p.Paused(False))
        self.do(SignalRanks(signal.SIGKILL))
        if isinstance(self.stage, Connected):
            self.disconnect(event)

    def note_exit(self, event: p.RanksExited) -> None:
        self.code, self.ranks_run = event.code, False
        # Ranks that have outlived the connection for long had not lost the hub themselves.
        self.is_hub_gone &= self._now < self._hung_up_on_at + self.settings.cut_off_time
        self.report(event)
        if self.signum:
            self._goes_at = self._now + _VERDICT_WAIT

    def note_all_gone(self, _: AllGone) -> None:
        self._anything_runs = False

    def report_sweep(self, event: p.HostSwept) -> None:
        self._is_sweeping = False
        self.report(event)

    # The end

    def sweep_last(self, _: TimeUp) -> None:
        self.stage = Sweeping()
        self.do(p.Sweep(not self.ranks_run, _SWEEP_GRACE, awaits_deaths=not self._last_word))

    def finish(self, _: p.HostSwept) -> None:
        self.stage = self._outcome()

    def _outcome(self) -> Done:
        if isinstance(last := self._last_word, p.JobMoved):
            return Done(0, moved_to=last.address)
        if last:
            is_unused = self.is_admitted and self.code is None and not self.settings.spare
            unused = "the job finished before this host was given any ranks" * is_unused
            return Done(last.code, last.words or unused)
        if self.code == 0 and not self.ranks_run:  # only the hub gives that code
            return Done(0)
        may_look = self._has_lost_hub and self.settings.hub_may_move
        if self.signum:  # which says more than that the ranks had lost their hub
            of_ranks = None if self.code == codes.LOST else self.code
            return Done(of_ranks or 128 + self.signum, "", may_look)
        if self.is_orphaned:
            return Done(self.code or codes.LOST, "", may_look)
        how = "has died" if self.is_hub_gone else "no longer answers"
        why = f"node-lost: {self.hub_host or 'the first host'}: its rankguard {how}"
        return Done(self.code or codes.LOST, f"{why}, and the job is over for this host", may_look)

    @property
    def has_last_word(self) -> bool:
        """The hub has said how the job ended, or why this host is no part of it."""
        return isinstance(self._last_word, p.JobOver)


TABLE = Table(Stage)
CONNECTED, ALONE, SWEEPING = TABLE.columns
LIVE = CONNECTED | ALONE | SWEEPING


def from_hub(order: type[E], rule: Callable[[Host, E], None]) -> None:
    TABLE.add(order, HUB, {CONNECTED: rule, ALONE | SWEEPING: nothing})


def from_here(event: type[E], row: Mapping[Stages, Callable[[Host, E], None]]) -> None:
    TABLE.add(event, HERE, row)


# fmt: off
from_hub(p.Ping,           Host.report)
from_hub(p.HostAdmitted,   Host.note_admission)
from_hub(p.Launch,         Host.launch)
from_hub(p.FreezeStep,     Host.allow_save)
from_hub(p.VerdictSoFar,   Host.allow_save)
from_hub(p.RestartInPlace, Host.allow_no_save)
from_hub(p.Paused,         Host.do)
from_hub(p.Sweep,          Host.sweep)
from_hub(p.CheckSpare,     Host.do)
from_hub(p.JobOver,        Host.leave)
from_hub(p.JobMoved,       Host.leave)
from_hub(p.JobState,       Host.note_state)
from_hub(p.RecordCopy,     Host.do)
from_hub(p.HangUp,         Host.be_given_up)
from_here(Disconnected,    {CONNECTED: Host.lose_hub, ALONE | SWEEPING: nothing})
from_here(p.Signalled,     {LIVE: Host.pass_on_signal})
from_here(p.Noticed,       {LIVE: Host.pass_on_notice})
from_here(p.Relay,         {LIVE: Host.relay})
from_here(p.Paused,        {LIVE: Host.pause})
from_here(p.Lost,          {LIVE: Host.kill_with_guard})
from_here(p.RanksExited,   {LIVE: Host.note_exit})
from_here(p.SpareChecked,  {LIVE: Host.report})
from_here(AllGone,         {LIVE: Host.note_all_gone})
from_here(p.HostSwept,     {CONNECTED | ALONE: Host.report_sweep, SWEEPING: Host.finish})
from_here(TimeUp,          {CONNECTED: Host.give_up_hub,
                            ALONE: Host.sweep_last,
                            SWEEPING: nothing})
# fmt: on
