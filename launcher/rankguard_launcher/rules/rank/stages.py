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
    """The supervisor waits for the hub to admit it."""

    early: list[Message]  # signals, until then


class Admitted(Data):
    """The supervisor waits for the other ranks to join."""


class Running(Data):
    """The rank's processes do their work."""


class Saving(Data):
    """The rank's processes have had a signal, and get time to save."""

    ends: float  # the hub sees to that, while it is there


class Cleaning(Data):
    """The rank's processes are being ended."""


class Clean(Data):
    """No process is left. The supervisor waits for the exit code, or for another attempt."""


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
