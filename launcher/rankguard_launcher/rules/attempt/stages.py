"""The stages of an attempt, each with its own data, and the deadlines that can pass in them."""

from math import inf

from rankguard_launcher.model.data import Data
from rankguard_launcher.model.protocol import Message


class Joining(Data):
    """The supervisors connect to the hub. No rank has started."""


class Running(Data):
    """The job does its work."""

    until: float = inf  # for stragglers, once one rank has finished


class Saving(Data):
    """A signal has come, and the program has --checkpoint-timeout to save and exit."""

    until: float


class Reacting(Data):
    """A served job's rank has died, and the task has --shutdown-grace to exit."""

    until: float = inf


class Draining(Data):
    """A served job's task has exited, and its queued batches finish."""

    until: float = inf


class Stopping(Data):
    """The stop helper runs, and the servers exit."""

    until: float  # for batches that still run
    helper_runs: bool = True


class Ending(Data):
    """Every process gets TERM and then KILL. One that is finishing its work gets time first."""

    unclean: set[int]
    finishing: set[int]  # those of them that have asked for time
    until: float
    is_extended: bool = False  # for those; nobody else is waited for


class Done(Data):
    """The attempt's verdict is final."""


Stage = Joining | Running | Saving | Reacting | Draining | Stopping | Ending | Done


class RestartWanted(Message):
    """The run wants a new attempt, though nothing has failed."""

    why: str
    may_save: bool  # so the ranks get TERM and the checkpoint timeout; or else KILL at once


class StageTimeUp(Message):
    """The stage's own deadline."""


class StartupTimeUp(Message):
    pass


class ShutdownTimeUp(Message):
    pass


class BatchTimeUp(Message):
    """A failed batch has not both drained and been looked at."""


class RealCauseTimeUp(Message):
    """No real failure has followed one that looked like its consequence."""


class RollCallTimeUp(Message):
    pass


class HintCallTimeUp(Message):
    pass


class StillLeaving(Message):
    """A failed rank has been on its way out for so long that the user should hear of it."""


class Stranded(Message):
    pass


class Stuck(Message):
    """A rank's departure has left every rank waiting."""


class AgreementTimeUp(Message):
    pass


class Stalled(Message):
    pass


class DiagnosisTimeUp(Message):
    pass


class Orphaned(Message):
    """The process in front was lost, and no signal has come to explain that."""
