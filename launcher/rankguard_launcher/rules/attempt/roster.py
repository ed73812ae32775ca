"""Who is in the job, and how far each rank has come."""

from collections import Counter, defaultdict
from math import inf

from rankguard_launcher.model import text
from rankguard_launcher.model.protocol import Ended, Joined, Start


class Roster:
    def __init__(self, size: int | None) -> None:
        self.size = size  # in front of a launcher, the first supervisor brings it
        self.members: dict[int, Joined] = {}
        self.reachable: set[int] = set()
        self.uses_mpi: set[int] = set()
        self.loading: set[int] = set()  # servers that have yet to come to MPI_Init
        self.initializing: set[int] = set()  # and to come out of it
        self.ready: set[int] = set()
        self.running: set[int] = set()  # ranks whose server or command has not exited
        self.clean: set[int] = set()  # one whose guard is killed does not wait for our word
        self.fates: dict[int, str] = {}
        self.ready_by = inf
        self.one_finalized = False  # and so all have come to MPI_Finalize
        self.one_left_unfinalized = False  # it has exited without that, so no other can finish it
        self.one_may_still_run = False  # it was lost, with time for its work on its way out

    def add(self, member: Joined) -> None:
        self.size = self.size or member.size
        self.members[member.rank] = member
        self.reachable.add(member.rank)

    def note_ports(self, free_port: int, next_port: int) -> None:
        """For an attempt with the same members."""
        self.members[0] = self.members[0].replace(free_port=free_port, next_port=next_port)

    def lose(self, rank: int) -> None:
        self.reachable.discard(rank)
        self.running.discard(rank)
        self.fates.setdefault(rank, "lost")

    def host(self, rank: int) -> str | None:
        return self.members[rank].host if rank in self.members else None

    @property
    def all_joined(self) -> bool:
        return len(self.members) == self.size

    @property
    def all_ready(self) -> bool:
        return len(self.ready) == self.size

    def starts(self, hub_machine: str, in_front: bool) -> dict[int, Start]:
        machines = {rank: self.members[rank].machine for rank in sorted(self.members)}
        sizes = Counter(machines.values())
        numbers = {machine: number for number, machine in enumerate(sizes)}
        # The deputy should not share the hub's fate.
        others = [rank for rank in machines if in_front or rank != 0]
        deputy = min(others, key=lambda rank: machines[rank] == hub_machine, default=None)
        seen: Counter[str] = Counter()
        orders, first = {}, self.members[0]
        for rank, machine in machines.items():
            place = seen[machine], sizes[machine], numbers[machine], len(sizes)
            master = first.free_port, first.address, first.next_port
            orders[rank] = Start(*place, rank == deputy, *master)
            seen[machine] += 1
        return orders

    def late_ranks(self) -> tuple[list[int], str]:
        """The ranks that hold up the start. Those that only wait in MPI_Init come last."""
        everyone = set(range(self.size or 0))
        if not self.all_joined:
            missing = sorted(everyone - self.members.keys())
            return missing, f"{text.ranks(missing) if missing else 'the ranks'} did not connect"
        if self.uses_mpi and (missing := sorted(everyone - self.uses_mpi)):
            return missing, f"{text.ranks(missing)} did not call MPI_Init"
        missing = sorted(self.initializing or everyone - self.ready)
        return missing, f"{text.ranks(missing)} did not finish MPI_Init"

    def note_end(self, rank: int, end: Ended, by_us: bool) -> None:
        self.one_finalized |= end.finalized
        self.one_left_unfinalized |= end.gone and end.unfinalized
        if end.gone:
            self.running.discard(rank)
        if end.code == 0 and not end.ours:
            self.fates.setdefault(rank, "exited 0")
        else:
            self.fates.setdefault(rank, "ended by rankguard" if by_us else "failed")

    def grouped_fates(self) -> tuple[tuple[str, list[int]], ...]:
        groups, unended = defaultdict(list), self.running & self.ready
        for rank in range(self.size or 0):
            otherwise = "had not exited" if rank in unended else "never started"
            groups[self.fates.get(rank, otherwise)].append(rank)
        return tuple(groups.items())
