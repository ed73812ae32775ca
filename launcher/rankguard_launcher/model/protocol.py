"""Everything that supervisors and the hub say to each other. On the wire it is JSON, never pickle.

A code is always as a shell would give it: the exit status, or 128+N for signal N.

A message travels as a list: its name, and then its fields in order. So a new field goes last and
has a default. Fields and kinds that a release does not know are ignored. Raise VERSION for a change
that an older release cannot safely ignore. Joined, Failed and Exit must stay, since they say so.
"""

from typing import Any

from rankguard_launcher.model.data import Data

VERSION = 2
HUB = -1  # in place of a rank: the process in front, a subcommand, or everyone
# How a rank waits: at its launcher's barrier, as in MPI_Finalize; spinning in the MPI library;
# asleep for a long while; or busy where the kernel does not let us look.
AT_BARRIER, IN_MPI, IDLE, UNSEEN = "at the barrier", "in MPI", "idle", "unseen"


class Cause(Data):
    kind: str
    code: int
    message: str
    rank: int | None = None
    host: str | None = None
    detail: str = ""  # a traceback, a stack, or last lines of output
    hint: str = ""


class Message(Data):
    pass


# Events: from a supervisor to the hub.


class Joined(Message):
    rank: int
    size: int
    host: str
    machine: str  # differs between hosts, even if their names do not
    each: bool | None = None  # None if the hub has the command line
    free_port: int = 0
    slurm_job: str | None = None
    version: int = 1  # the first release sent neither
    release: str = "0.1.0"


class Beat(Message):
    """Sent both ways, so that silence means something."""


class Dialled(Message):
    """The rank has come to MPI_Init."""


class Initialized(Message):
    """The built-in server has come out of MPI_Init."""


class Ready(Message):
    """The rank's server or command has joined the job."""


class Failed(Message):
    """A set-up error or a failed probe."""

    kind: str
    code: int
    message: str
    detail: str = ""
    hint: str = ""


class Ended(Message):
    role: str  # "task", "helper", or "rank": a server or an --each command
    code: int
    how: str = ""
    detail: str = ""
    gone: bool = True  # False: it has failed, and has yet to exit
    ours: bool = False  # it followed our clean-up TERM or KILL
    echo: bool = False  # it looks like the result of a peer's death
    batch: str | None = None  # the failed batch whose error it let out
    unfinalized: bool = False
    finalized: bool = False
    absent: bool = False  # it never joined the MPI world, and has left no process that could
    inner_rank: int | None = None  # the one that failed, if the command is a launcher itself


class Failing(Message):
    """A hint: the rank's program has begun to exit with an error."""

    code: int
    how: str
    detail: str
    echo: bool
    own: bool  # it is the process that we started, so nothing can handle its failure
    told: bool = True  # False: we have only its output to go by


class Concluded(Message):
    """The rank has called MPI_Abort with 0, which ends the job and is no failure."""


class Outlived(Message):
    """That program has exited, and its wrapper runs on."""


class Waiting(Message):
    how: str  # empty: it works


class Present(Message):
    """The answer to a roll call: every failure on this rank so far has been reported."""

    for_hint: bool = False


class Connected(Message):
    """The task has connected."""


class BatchFailed(Message):
    batch: str
    traceback: str
    skips: bool
    rank: int | None = None  # if not the sender's


class BatchDrained(Message):
    batch: str


class BatchSeen(Message):
    batch: str


class Idle(Message):
    """The leader has run all that the task queued."""


class Signalled(Message):
    signum: int
    again: bool = False  # a second Ctrl-C, or `rankguard stop --kill`


class Noticed(Message):
    reason: str
    signum: int | None = None


class Frozen(Message):
    step: int | None
    heard: bool  # something on this rank can receive a notice


class Heeded(Message):
    """should_stop() gave True, or a notice was passed on as a signal."""


class Progress(Message):
    advanced: bool
    busy: bool


class Phases(Message):
    names: list[str]  # outermost first
    stall_timeout: float | None


class Paused(Message):
    """Sent both ways: the job is suspended, or resumed."""

    paused: bool


class Lost(Message):
    message: str
    silent: bool = False  # False: it is known to have died
    reachable: bool = False  # only its guard died, and it still takes orders


class Finishing(Message):
    """The rank has work on its way out, and may need until the shutdown deadline."""


class Clean(Message):
    left: list[str]  # processes that KILL could not end
    output_lost: bool = False
    in_doubt: tuple[str, ...] = ()  # files in /dev/shm that may be the job's


class Snapshot(Message):
    survey: int
    facts: dict[str, Any]


# Events that the hub makes itself.


class LauncherExited(Message):
    name: str
    code: int


class Diagnosed(Message):
    rank: int | None
    why: str
    detail: str


# From a subcommand, as its first message. It may also send Noticed or Signalled.


class Query(Message):
    stacks: bool


class Feed(Message):
    """A first message too: the caller wants the job's input on this connection."""


# Orders: from the hub to supervisors.


class Welcome(Message):
    job: dict[str, Any]  # id, attempt, record, run_id, settings, command
    streams: tuple[int, ...] = ()  # the standard streams whose descriptors come with this
    feed: str = ""  # the ticket with which to call for the job's input


class Start(Message):
    local_rank: int
    local_size: int
    host_rank: int
    hosts: int
    heir: bool  # it finishes the record if the hub is lost
    master_port: int
    master_addr: str = ""


class Proceed(Message):
    """Sent twice: when every server has come to MPI_Init, and when every one is out of it.

    One that went in sooner would spin, and starve the rest. One that went on sooner could crash
    a peer: Open MPI 4.1 under srun does not survive a message that comes during MPI_Init.
    """


class Deliver(Message):
    signum: int


class RollCall(Message):
    for_hint: bool = False  # it settles who failed first, and the job goes on


class Release(Message):
    """Let the failing program go on with its exit."""


class Watch(Message):
    """Report whether the rank waits, or stop that."""

    on: bool


class FailBatch(Message):
    batch: str
    rank: int
    host: str
    traceback: str
    skips: bool


class LoseWorld(Message):
    reason: str


class Drain(Message):
    pass


class StopServers(Message):
    pass


class Freeze(Message):
    pass


class StopAt(Message):
    step: int | None


class Relay(Message):
    """Pass a signal on to the programs that handle it."""

    signum: int
    is_notice: bool = True


class Survey(Message):
    number: int
    stacks: bool


class Standing(Message):
    """The verdict so far, for a supervisor that may have to finish without the hub."""

    cause: list[Any]
    code: int


class Terminate(Message):
    patience: float = 0  # for work on its way out
    finalized: bool = False  # the MPI world has ended in order, so all ranks are on their way out
    stalled: bool = False  # perhaps on its output, for whose reader we then do not wait again


class Kill(Message):
    pass


class Exit(Message):
    code: int


# Orders that the hub carries out itself.


class Say(Message):
    text: str


class Diagnose(Message):
    """Ask every rank for its stack, and answer with Diagnosed."""


_KINDS = {kind.__name__: kind for kind in Message.__subclasses__()}


def encode(message: Message) -> list[Any]:
    return [type(message).__name__, *message.values()]


def decode(data: list[Any]) -> Message:
    """A kind that we do not know is only a sign of life."""
    kind = _KINDS.get(data[0], Beat)
    return kind(*data[1 : 1 + len(kind.FIELDS)])


def mismatch(supervisor: str, hub: str) -> str:
    return f"this is rankguard {supervisor}, which cannot talk to the job's rankguard {hub}"
