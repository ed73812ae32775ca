"""Watching a set of GPUs, or the host's ports, for as long as the agent runs.

Several ranks share each watch. Its events go to the hub as those of the first of them.
"""

from collections.abc import Callable

from rankguard_launcher.drivers.agent.processes import Processes
from rankguard_launcher.model import hardware
from rankguard_launcher.model.protocol import HardwareEvent
from rankguard_launcher.observe.hardware import infiniband
from rankguard_launcher.observe.hardware.watcher import Gpu, Watcher
from rankguard_launcher.system import procfs
from rankguard_launcher.system.background import Background

_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 60.0  # between readings. A failure gets one at once
_DRIVER_START = 30.0  # it may take this long to wake the GPUs, which is no sign of trouble


def _repeat(rank: Processes, read: Callable[[], object], pause: float = _FIRST_PAUSE) -> None:
    def again() -> None:
        read()
        _repeat(rank, read, min(2 * pause, _LONGEST_PAUSE))

    rank.loop.later(pause, again)


class GpuWatch:
    def __init__(self, first: Processes) -> None:
        self.watcher, self.first = Watcher(first.parent), first
        self.is_ending = False
        self.pids: dict[int, set[int]] = {}  # by GPU: the job's processes that were seen on it
        self._parents: set[int] = set()  # the thin parents of the ranks that share it
        self._of_others: set[int] = set()  # GPUs on which other processes of this host were seen
        self._told: set[tuple[str, str]] = set()  # the conditions, in this attempt
        self.watcher.on_reading, self.watcher.on_xid = self._read, self._hear_xid

    @property
    def gpus(self) -> list[Gpu]:
        return [gpu for gpu in self.watcher.gpus if self._is_ours(gpu.number)]

    async def start(self) -> None:
        await self.watcher.start(self.first.parent.environ)
        _repeat(self.first, self.watcher.ask)

    def add(self, rank: Processes) -> None:
        """For each rank, in each attempt."""
        self._parents.add(rank.parent.pid)
        if rank.parent is self.first.parent:
            self.first, self.is_ending, self._told = rank, False, set()

    async def look(self, timeout: float) -> bool:
        """Whether all that the GPUs have to report has been sent."""
        watcher = self.watcher
        if await watcher.look(timeout):
            return bool(self.gpus) and all(gpu.has_events for gpu in self.gpus)
        is_due = watcher.gpus or self.first.loop.now > watcher.started_at + _DRIVER_START
        if is_due and not watcher.is_gone:
            self._tell_once(HardwareEvent("NVIDIA's driver", "did not answer", hardware.UNCLEAR))
        return False

    def _is_ours(self, number: int) -> bool:
        """The job may see a GPU that only another job uses."""
        return number in self.pids or number not in self._of_others

    def _read(self) -> None:
        for gpu in self.watcher.gpus:
            # In a container, NVML's pids may be the host's, which tell us nothing.
            for pid in [pid for pid, _ in gpu.users if procfs.find(pid)]:
                if not self._parents.isdisjoint(procfs.ancestors(pid)):
                    self.pids.setdefault(gpu.number, set()).add(pid)
                elif pid not in self.pids.get(gpu.number, ()):
                    self._of_others.add(gpu.number)
        for gpu in self.gpus:
            for event in gpu.conditions():
                self._tell_once(event)

    def _hear_xid(self, number: int, event: HardwareEvent) -> None:
        is_our_doing = self.is_ending and event.xid == hardware.CANCELLED_WORK
        if self._is_ours(number) and not is_our_doing:
            self._told.add((event.device, event.what.partition(" (")[0]))
            self._send(event)

    def _tell_once(self, event: HardwareEvent) -> None:
        if (event.device, event.what) not in self._told:
            self._told.add((event.device, event.what))
            self._send(event)

    def _send(self, event: HardwareEvent) -> None:
        if self.first.settings.watch_hardware:  # or only --bind has asked for the GPUs
            self.first.send(event)


class PortWatch:
    def __init__(self, first: Processes) -> None:
        self._first, self._background = first, Background(first.loop)
        self._ports: dict[str, infiniband.Port] = {}
        self._read()
        _repeat(first, self._read)

    def add(self, rank: Processes) -> None:
        """For each rank, in each attempt."""
        if rank.parent is self._first.parent:
            self._first = rank

    async def look(self, timeout: float) -> None:
        self._read()
        await self._background.finish(timeout)

    def _read(self) -> None:
        def read() -> None:
            ports = infiniband.read()
            self._first.loop.from_thread(lambda: self._compare(ports))

        if self._background.backlog < 1:
            self._background.do(read)

    def _compare(self, ports: dict[str, infiniband.Port]) -> None:
        for event in infiniband.changes(self._ports, ports):
            self._first.send(event)
        self._ports = ports
