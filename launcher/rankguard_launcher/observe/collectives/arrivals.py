"""When this rank entered its latest collectives. rules/hang/pace.py compares the ranks."""

import os
import time

from rankguard_launcher.drivers.agent.plugin import Facts
from rankguard_launcher.drivers.agent.processes import Processes
from rankguard_launcher.observe.collectives import flight
from rankguard_launcher.observe.collectives.members import PACE, Member

_DUMP_SHARE = 0.005  # of a rank's time, at most, goes to these dumps
_FEWEST_ENTRIES, _MOST_ENTRIES, _ENTRIES_OF_ALL_RANKS = 100, 1000, 32_000


class Arrivals:
    def __init__(self, of: Processes) -> None:
        self._of, self._loop = of, of.loop
        self._credit, self._credited_at = 0.0, 0.0  # seconds of the rank's that we may spend
        self._starved: dict[int, tuple[float, float]] = {}  # by pid: how long, and as of when

    async def read(self, members: list[Member], deadline: float) -> Facts:
        loop, place, heard_at, arrivals = self._loop, self._of.place, time.time(), {}
        members = [member for member in members if not member.link.closed]
        self._credit = min(self._credit + (loop.now - self._credited_at) * _DUMP_SHARE, 0.1)
        self._credited_at = loop.now
        if self._credit < -0.1:  # the user has made the recorder's buffer large
            return {}
        for member in members:
            member.ask(PACE)
        await loop.until(lambda: not any(m.owes(PACE) for m in members), deadline - loop.now)
        self._credit -= max((member.took for member in members), default=0)
        most = max(_FEWEST_ENTRIES, min(_ENTRIES_OF_ALL_RANKS // place.size, _MOST_ENTRIES))
        for member in members:
            entries = flight.read(member.dumps.pop(PACE, []))[1][-most:]
            times = [(entry.group, entry.number, entry.entered_at) for entry in entries]
            if times:
                rank = member.rank if len(members) > 1 else place.rank
                arrivals[str(rank)] = times, self._share_starved(member)
        return {"arrivals": arrivals, "heard_at": heard_at, "sent_at": time.time()}

    def _share_starved(self, member: Member) -> float:
        if not member.process:
            return 0
        now = member.process.starved(), time.clock_gettime(time.CLOCK_BOOTTIME)
        born = 0.0, member.process.started / os.sysconf("SC_CLK_TCK")
        before, self._starved[member.pid] = self._starved.get(member.pid, born), now
        return (now[0] - before[0]) / max(now[1] - before[1], 0.01)
