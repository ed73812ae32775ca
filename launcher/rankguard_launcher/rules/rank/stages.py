"""The stages of a supervisor, and the events that it makes itself."""

from rankguard_launcher.model.data import Data
from rankguard_launcher.model.protocol import Cause, Message


class End(Data):
    code: int
    cause: Cause | None = None  # if it falls to this rank to finish the record
    hub_may_run: bool = False  # we are cut off from it
    is_withheld: bool = False  # the launcher gets 0 in place of the code


class IfAgentDies(Data):
    """What the rank's thin parent is then to do, settled beforehand."""

    saves_until: float  # the command may run on until then
    end: End
    grace: float = 0  # from TERM to KILL after that. A server would outlast it


class Connecting(Data):
    """It waits for the hub's welcome."""

    early: list[Message]  # signals, until then


class Admitted(Data):
    """It waits for the other ranks."""


class Running(Data):
    """The rank's processes do their work."""


class Saving(Data):
    """They have had a signal, and time to act on it."""

    ends: float  # the hub sees to that, while it is there


class Cleaning(Data):
    """They are being ended."""


class Clean(Data):
    """None is left, and it waits for the exit code or another attempt."""


class SavingAlone(Data):
    """The hub is lost, and the save goes on."""

    end: End
    until: float


class CleaningAlone(Data):
    """The hub is lost or has left, and the processes are being ended."""

    end: End


class Done(Data):
    """The supervisor exits."""

    end: End


Stage = (
    Connecting | Admitted | Running | Saving | Cleaning | Clean | SavingAlone | CleaningAlone | Done
)


class Silence(Message):
    """Nothing has come from the hub for too long."""


class SignalUnanswered(Message):
    pass


class NoStepAgreed(Message):
    pass


class SaveTimeUp(Message):
    pass
