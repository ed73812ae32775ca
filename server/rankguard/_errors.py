"""The exceptions that calls to a world can raise."""


class BatchError(Exception):
    """A function raised on one of the ranks. This is the first such exception of its batch."""

    __module__ = "rankguard"

    def __init__(self, rank: int, host: str, traceback: str) -> None:
        super().__init__(rank, host, traceback)
        self.rank = rank
        self.host = host
        self.traceback = traceback

    def __str__(self) -> str:
        return f"a batch failed on rank {self.rank} ({self.host})\n{self.traceback.rstrip()}"


class BatchSkipped(Exception):
    """The batch was queued behind one that failed. It ran nowhere, and can be sent again."""

    __module__ = "rankguard"


class WorldLost(Exception):
    """A rank or its host is gone. No further batch will run in this job."""

    __module__ = "rankguard"
