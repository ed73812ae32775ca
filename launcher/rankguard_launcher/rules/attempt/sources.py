"""Which sign of life is a job's progress: the most telling that it gives, and no other."""

from collections import Counter

from rankguard_launcher.model.protocol import COLLECTIVES, FILE, HEARTBEATS, OUTPUT, PATTERN
from rankguard_launcher.model.settings import Settings


class Sources:
    def __init__(self, settings: Settings) -> None:
        self.may_heartbeat = settings.serve
        self.grouped: set[int] = set()  # ranks whose collectives we can see
        self.ungrouped: set[int] = set()  # and those whose we could, until they left the group
        self.heard: Counter[str] = Counter()  # reports, by source
        self.size = 1
        self._printers: set[int] = set()
        self._settings = settings

    @property
    def current(self) -> str:
        if self._settings.progress_pattern:
            return PATTERN
        if HEARTBEATS in self.heard:
            return HEARTBEATS
        if self._settings.stall_file:
            return FILE
        # A rank that its peers have left, to write up the results, has nobody to call on.
        has_peers = len(self.grouped) >= min(self.size, 2)
        return COLLECTIVES if COLLECTIVES in self.heard and has_peers else OUTPUT

    def all_have_printed(self, rank: int) -> bool:
        """Its main thread has. Once every rank's has, none of them is stuck in a collective."""
        self._printers.add(rank)
        if self.current != COLLECTIVES or not self._printers >= self.grouped:
            return False
        self._printers.clear()
        return True

    def ends_the_start(self, source: str) -> bool:
        """A program that is going to heartbeat has its start timeout until it does."""
        return source not in (OUTPUT, COLLECTIVES) or not self.may_heartbeat
