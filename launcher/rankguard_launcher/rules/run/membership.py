"""Where there is one command on each host: which of the callers belong to the job.

A caller that finds its place taken may be the replacement of a host that has died in silence. So it
is refused only once the holder has been heard from again.
"""

import signal
from collections.abc import Collection, Container
from math import inf
from typing import Any

from rankguard_launcher.model import codes, text
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.protocol import HERE
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.run import stages
from rankguard_launcher.rules.run.voters import Voters
from rankguard_launcher.rules.table import Messages

OWN = 0  # the hub's own host. Callers count from 1, in the order in which they came
_OTHER_JOB = (
    "Give each job a port of its own. If they are one job, give all hosts the same --rdzv-id."
)


class Member:
    def __init__(self, name: str, host: p.HostJoined, now: float) -> None:
        self.name, self.host, self.heard_at = name, host, now
        self.is_idle = True  # nothing of an earlier launch runs there
        self.is_leaving = False  # it has said so itself
        self.told: p.JobState | None = None


class Membership:
    def __init__(
        self,
        settings: Settings,
        own: p.HostJoined,
        job_id: str,
        now: float,
        voters: Voters | None = None,
    ) -> None:
        assert settings.nnodes
        self.voters = voters or Voters(own.id)
        self.voters.arrive(own.id)
        self.taken = {OWN: Member(own.host, own, inf)}
        self.ping_at = now + settings.ping_interval
        self._settings, self._own, self._most = settings, own, settings.nnodes[1]
        self._standing: dict[int, tuple[p.HostJoined, float]] = {}  # and since when
        self._job_id = job_id
        self._names = {own.host}
        self._orders: Messages = []
        self._told: object = None
        self._is_end_agreed = False

    def arrive(self, now: float, caller: int, host: p.HostJoined) -> None:
        own = self._own
        if host.returns_to not in ("", self._job_id):
            why = f"node-lost: {own.host}: it runs another job now, so the job on this host is over"
            self._turn_away(caller, why, codes.LOST)
        elif host.version != own.version:
            self._disagree(caller, f"{host.host}: {p.mismatch(host.release, own.release)}")
        elif host.job != own.job:
            why = f"another job, with another command or id, has this endpoint on {own.host}"
            self._turn_away(caller, f"{why}. {_OTHER_JOB}")
        elif flag := next((f for f in own.terms if host.terms.get(f) != own.terms[f]), None):
            theirs, ours = host.terms.get(flag), own.terms[flag]
            self._disagree(caller, f"{flag} is {theirs} on {host.host}, and {ours} on {own.host}")
        else:
            for earlier in [
                c for c, one in self.taken.items() if host.id and one.host.id == host.id
            ]:
                self._hang_up(earlier)
            self._standing[caller] = host, now
            self._orders += [(rival, p.Ping()) for rival in self._rivals(host) if rival != OWN]

    def hear(self, now: float, caller: int, message: p.Message | None = None) -> None:
        if not (member := self.taken.get(caller)):
            return
        member.heard_at = max(member.heard_at, now)
        if isinstance(message, p.JobStateNoted):
            self.voters.note(member.host.id, message.version)
        elif isinstance(message, p.HostSwept):
            member.is_idle = True
            if all(one.is_idle for one in self.taken.values()):
                self.voters.at_work -= {one.host.id for one in self.taken.values()}
        elif isinstance(message, p.HostLeaving):
            member.is_leaving = True
            if not message.has_ranks:
                self.voters.gone.add(member.host.id)
                self._hang_up(caller, is_on_purpose=True)
        elif isinstance(message, p.HangUp):  # it has given us up, and looks for another hub
            self._hang_up(caller)

    def launch(self, callers: Collection[int]) -> None:
        self.voters.at_work = {self.taken[caller].host.id for caller in callers}
        self.voters.missing.clear()
        for caller in callers:
            self.taken[caller].is_idle = False

    def lose(self, now: float, caller: int) -> None:
        """Its connection has closed. Unless that followed a silence, its command has exited."""
        member = self.taken.get(caller)
        if member and now < member.heard_at + self._settings.peer_timeout / 2:
            self.voters.gone.add(member.host.id)
        self.vacate(caller)

    def dismiss(self, names: Container[str]) -> None:
        """If only a rank had the TERM, its host may never hear of this. So it keeps its vote."""
        why = "this host has left the job, and the others go on"
        for caller in [caller for caller, one in self.taken.items() if one.name in names]:
            if self.taken[caller].is_leaving:
                self.voters.gone.add(self.taken[caller].host.id)
            self._turn_away(caller, why, 128 + signal.SIGTERM)

    def vacate(self, caller: int) -> None:
        self.taken.pop(caller, None)
        self._standing.pop(caller, None)

    def step(
        self, now: float, at_work: Container[str] = (), run: dict[str, Any] | None = None
    ) -> Messages:
        """Orders are for callers, or for HERE if they are news for the run.

        A host that is `at_work` keeps its place: whether it is lost goes by its ranks.
        `run` is what the next hub would need of this one's rules.
        """
        if self.ping_at <= now:
            self._ping(now, at_work)
        for caller, (host, since) in list(self._standing.items()):
            self._place(now, caller, host, since)
        members, voters = self._in_order(), self.voters
        if run:
            self._share(run)
        news = stages.HostsChanged(
            [[member.name, member.host.ranks, member.is_idle] for member in members],
            tuple(member.name for member in members if member.host.is_spare),
            voters.has_majority({member.host.id for member in members}),
            len(voters.missing),
        )
        if news != self._told:
            self._told = news
            self._orders.append((HERE, news))
        orders, self._orders = self._orders, []
        return orders

    def _share(self, run: dict[str, Any]) -> None:
        voters = self.voters
        voters.update({one.host.id: one.host.address for one in self.taken.values()}, run)
        for caller, member in self.taken.items():
            if voters.state and member.told is not voters.state:
                member.told = voters.state
                self._orders.append((caller, voters.state))
        if voters.is_end_agreed != self._is_end_agreed:
            self._is_end_agreed = not self._is_end_agreed
            self._orders.append((HERE, stages.EndAgreed(self._is_end_agreed)))

    def _hang_up(self, caller: int, is_on_purpose: bool = False) -> None:
        self.vacate(caller)
        self._orders.append((caller, p.HangUp(is_on_purpose)))

    def _ping(self, now: float, at_work: Container[str]) -> None:
        self.ping_at = now + self._settings.ping_interval
        for caller in (self.taken.keys() | self._standing.keys()) - {OWN}:
            member = self.taken.get(caller)
            is_late = member and now - member.heard_at > self._settings.peer_timeout
            is_silent = member and is_late and member.name not in at_work
            self._hang_up(caller) if is_silent else self._orders.append((caller, p.Ping()))

    def _place(self, now: float, caller: int, host: p.HostJoined, since: float) -> None:
        rivals = [self.taken[rival] for rival in self._rivals(host)]
        if not rivals:
            name = f"{host.host}#{caller}" if host.host in self._names else host.host
            self._names.add(name)
            del self._standing[caller]
            self.taken[caller] = Member(name, host, now)
            self.voters.arrive(host.id)
            hub = self._own.host, self._own.address
            admitted = p.HostAdmitted(vars(self._settings), self._job_id, *hub)
            self._orders.append((caller, admitted))
        elif all(rival.heard_at > since for rival in rivals):
            if host.number is not None and rivals[0].host.number == host.number:
                both = f"{rivals[0].host.host} and {host.host} are both host {host.number}"
                self._disagree(caller, f"{both}: give each its own --node-rank")
            else:
                full = f"the job on {self._own.host} already has {text.count(self._most, 'host')}"
                self._turn_away(caller, f"{full}. Give each job a port of its own.")

    def _rivals(self, host: p.HostJoined) -> list[int]:
        """Those of which one must go before it can join."""
        regular = [caller for caller, member in self.taken.items() if not member.host.is_spare]
        same = [c for c, member in self.taken.items() if member.host.number == host.number]
        if same and host.number is not None:
            return same
        return regular if len(regular) >= self._most and not host.is_spare else []

    def _in_order(self) -> list[Member]:
        """Hosts with no number fill the gaps, in the order in which they came. Spares are last."""
        spares = [member for member in self.taken.values() if member.host.is_spare]
        numbered = {s.host.number: s for s in self.taken.values() if s.host.number is not None}
        rest = (member for member in self.taken.values() if member.host.number is None)
        rest = (member for member in rest if not member.host.is_spare)
        members = (numbered.get(number) or next(rest, None) for number in range(self._most))
        return [*filter(None, members), *spares]

    def _disagree(self, caller: int, why: str) -> None:
        self._orders.append((HERE, stages.HostDisagrees(why)))
        self._turn_away(caller, why)

    def _turn_away(self, caller: int, why: str, code: int = codes.CANNOT_START) -> None:
        self.vacate(caller)
        self._orders += [(caller, p.JobOver(code, why)), (caller, p.HangUp())]
