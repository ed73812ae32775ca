"""Which supervisors the hub still hears from."""

from collections.abc import Sequence
from math import inf

from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.protocol import HUB, Message
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.table import Messages

_ENDING_PING = 1.0  # supervisors wait for the exit code only while they hear from us
WARN_AFTER = 10.0


def silence(hosts: str, settings: Settings) -> str:
    limit = f"a host counts as lost after {text.duration(settings.peer_timeout)} (--peer-timeout)"
    return f"no answer from {hosts} for {text.duration(WARN_AFTER)}; {limit}"


class Contact:
    def __init__(self, settings: Settings, machine: str, in_front: bool, now: float) -> None:
        self.ping_at = now + settings.ping_interval
        self.lost_in_silence = self.left_alone = False
        self.kernels_answer = False  # the driver's word, that every host acknowledges our pings
        self.lost_at = -inf  # the latest loss
        self.losses: dict[int, p.Lost] = {}  # by rank
        self._settings, self._machine, self._in_front = settings, machine, in_front
        self._interval = settings.ping_interval
        self._heard: dict[int, float] = {}
        self._machines: dict[int, str] = {}
        self._names: dict[str, str] = {}  # by machine
        self._warned_of: set[str] = set()
        self._unwelcomed: dict[int, float] = {}  # as far as we know; and when each called

    @property
    def has_unwelcomed(self) -> bool:
        return bool(self._unwelcomed)

    @property
    def last_start(self) -> float:
        """Until then, a supervisor that was cut off as it called may yet get its Start."""
        calls = (self._unwelcomed.get(r, -inf) for r, loss in self.losses.items() if loss.silent)
        return max(calls, default=-inf) + p.WELCOME_WAIT

    def hear(self, now: float, events: Sequence[tuple[int, Message]]) -> Messages:
        """Returns them without pings, and without the words of ranks that we have given up."""
        news = []
        for rank, event in events:
            if isinstance(event, p.Joined):
                self._machines[rank], self._unwelcomed[rank] = event.machine, now
                self._names[event.machine] = event.host
            elif rank != HUB and rank not in self._heard:
                continue
            elif not isinstance(event, p.Lost):
                self._unwelcomed.pop(rank, None)
            if isinstance(event, p.Lost) and rank != HUB:
                self.losses[rank], self.lost_at = event, now
            if isinstance(event, p.Lost) and not event.reachable:
                self._heard.pop(rank, None)
                self.lost_in_silence |= event.silent
                self.left_alone |= event.alone
            elif rank != HUB:
                self._heard[rank] = now
            if not isinstance(event, p.Ping):
                news.append((rank, event))
        return news

    def follow(self, settings: Settings, now: float) -> None:
        """The peer timeout has changed."""
        self._settings, self._interval = settings, settings.ping_interval
        self.ping_at = min(self.ping_at, now + self._interval)

    def warning(self, now: float) -> str:
        """Of the hosts that have been silent for a while, once for each silence."""
        quiet = {self._machines[r] for r, at in self._heard.items() if now - at > WARN_AFTER}
        new, self._warned_of = sorted(quiet - self._warned_of), quiet
        return silence(text.some([self._names[one] for one in new]), self._settings) if new else ""

    def ping_more_often(self, now: float) -> None:
        """The job is ending."""
        self._interval = min(self._interval, _ENDING_PING)
        self.ping_at = min(self.ping_at, now + self._interval)

    def close(self) -> None:
        self.ping_at = inf

    def ping(self, now: float, may_be_paused: bool = False) -> Messages:
        """Returns what the silence says."""
        self.ping_at = now + self._interval
        missed = now - 2 * self._interval
        if (
            may_be_paused
            and self.kernels_answer
            and max(self._heard.values(), default=now) < missed
        ):
            self._heard = dict.fromkeys(self._heard, missed)
            return [(HUB, p.AllPaused())]
        timeout, machines = self._settings.peer_timeout, self._machines
        lost = {machines[rank] for rank, at in self._heard.items() if now - at > timeout}
        if not lost:
            return []
        # The ranks of a lost host were not all last heard at the same instant.
        quiet = {rank for rank, at in self._heard.items() if now - at > timeout / 2}
        others = {machines[rank] for rank in self._heard} - {self._machine}
        fine = {machines[rank] for rank in self._heard.keys() - quiet}
        events: Messages = []
        if len(others) > 1 and not others & fine:
            lost = others
            why = f"cut off: no answer from any other host for {text.duration(timeout)}"
            failure = p.Failed(v.NODE_LOST, codes.LOST, why, "", "Check this host's network.")
            events.append((HUB if self._in_front else 0, failure))
        why = f"no answer from its host for {text.duration(timeout)}"
        loss = p.Lost(why, silent=True, alone=True)
        return events + [(rank, loss) for rank in sorted(quiet) if machines[rank] in lost]
