"""Everything that supervisors and the hub say to each other. On the wire it is JSON, never pickle.

A code is always as a shell would give it: the exit status, or 128+N for signal N.
"""

from typing import Any, NamedTuple

HUB = -1  # in place of a rank: the process in front, a subcommand, or everyone
# How a rank waits: at its launcher's barrier, as in MPI_Finalize; spinning in the MPI library;
# asleep for a long while; or busy where the kernel does not let us look.
AT_BARRIER, IN_MPI, IDLE, UNSEEN = "at the barrier", "in MPI", "idle", "unseen"


class Cause(NamedTuple):
    kind: str
    code: int
    message: str
    rank: int | None = None
    host: str | None = None
    detail: str = ""  # a traceback, a stack, or last lines of output
    hint: str = ""


# Events: from a supervisor to the hub.


class Joined(NamedTuple):
    rank: int
    size: int
    host: str
    machine: str  # differs between hosts, even if their names do not
    each: bool | None = None  # None if the hub has the command line
    free_port: int = 0
    slurm_job: str | None = None


class Beat(NamedTuple):
    """Sent both ways, so that silence means something."""


class Dialled(NamedTuple):
    """The rank has come to MPI_Init."""


class Initialized(NamedTuple):
    """The built-in server has come out of MPI_Init."""


class Ready(NamedTuple):
    """The rank's server or command has joined the job."""


class Failed(NamedTuple):
    """A set-up error or a failed probe."""

    kind: str
    code: int
    message: str
    detail: str = ""
    hint: str = ""


class Ended(NamedTuple):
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


class Failing(NamedTuple):
    """A hint: the rank's program has begun to exit with an error."""

    code: int
    how: str
    detail: str
    echo: bool
    own: bool  # it is the process that we started, so nothing can handle its failure
    told: bool = True  # False: we have only its output to go by


class Concluded(NamedTuple):
    """The rank has called MPI_Abort with 0, which ends the job and is no failure."""


class Outlived(NamedTuple):
    """That program has exited, and its wrapper runs on."""


class Waiting(NamedTuple):
    how: str  # empty: it works


class Present(NamedTuple):
    """The answer to a roll call: every failure on this rank so far has been reported."""

    for_hint: bool = False


class Connected(NamedTuple):
    """The task has connected."""


class BatchFailed(NamedTuple):
    batch: str
    traceback: str
    skips: bool
    rank: int | None = None  # if not the sender's


class BatchDrained(NamedTuple):
    batch: str


class BatchSeen(NamedTuple):
    batch: str


class Idle(NamedTuple):
    """The leader has run all that the task queued."""


class Signalled(NamedTuple):
    signum: int
    again: bool = False  # a second Ctrl-C, or `rankguard stop --kill`


class Noticed(NamedTuple):
    reason: str
    signum: int | None = None


class Frozen(NamedTuple):
    step: int | None
    heard: bool  # something on this rank can receive a notice


class Heeded(NamedTuple):
    """should_stop() gave True, or a notice was passed on as a signal."""


class Progress(NamedTuple):
    advanced: bool
    busy: bool


class Phases(NamedTuple):
    names: list[str]  # outermost first
    stall_timeout: float | None


class Paused(NamedTuple):
    """Sent both ways: the job is suspended, or resumed."""

    paused: bool


class Lost(NamedTuple):
    message: str
    silent: bool = False  # False: it is known to have died
    reachable: bool = False  # only its guard died, and it still takes orders


class Finishing(NamedTuple):
    """The rank has work on its way out, and may need until the shutdown deadline."""


class Clean(NamedTuple):
    left: list[str]  # processes that KILL could not end
    output_lost: bool = False
    in_doubt: tuple[str, ...] = ()  # files in /dev/shm that may be the job's


class Snapshot(NamedTuple):
    survey: int
    facts: dict[str, Any]


# Events that the hub makes itself.


class LauncherExited(NamedTuple):
    name: str
    code: int


class Diagnosed(NamedTuple):
    rank: int | None
    why: str
    detail: str


# From a subcommand, as its first message. It may also send Noticed or Signalled.


class Query(NamedTuple):
    stacks: bool


class Feed(NamedTuple):
    """A first message too: the caller wants the job's input on this connection."""


# Orders: from the hub to supervisors.


class Welcome(NamedTuple):
    job: dict[str, Any]  # id, attempt, record, run_id, settings, command
    streams: tuple[int, ...] = ()  # the standard streams whose descriptors come with this
    feed: str = ""  # the ticket with which to call for the job's input


class Start(NamedTuple):
    local_rank: int
    local_size: int
    host_rank: int
    hosts: int
    heir: bool  # it finishes the record if the hub is lost
    master_port: int
    master_addr: str = ""


class Proceed(NamedTuple):
    """Sent twice: when every server has come to MPI_Init, and when every one is out of it.

    One that went in sooner would spin, and starve the rest. One that went on sooner could crash
    a peer: Open MPI 4.1 under srun does not survive a message that comes during MPI_Init.
    """


class Deliver(NamedTuple):
    signum: int


class RollCall(NamedTuple):
    for_hint: bool = False  # it settles who failed first, and the job goes on


class Release(NamedTuple):
    """Let the failing program go on with its exit."""


class Watch(NamedTuple):
    """Report whether the rank waits, or stop that."""

    on: bool


class FailBatch(NamedTuple):
    batch: str
    rank: int
    host: str
    traceback: str
    skips: bool


class LoseWorld(NamedTuple):
    reason: str


class Drain(NamedTuple):
    pass


class StopServers(NamedTuple):
    pass


class Freeze(NamedTuple):
    pass


class StopAt(NamedTuple):
    step: int | None


class Relay(NamedTuple):
    """Pass a signal on to the programs that handle it."""

    signum: int
    is_notice: bool = True


class Survey(NamedTuple):
    number: int
    stacks: bool


class Standing(NamedTuple):
    """The verdict so far, for a supervisor that may have to finish without the hub."""

    cause: list[Any]
    code: int


class Terminate(NamedTuple):
    patience: float = 0  # for work on its way out
    finalized: bool = False  # the MPI world has ended in order, so all ranks are on their way out
    stalled: bool = False  # perhaps on its output, for whose reader we then do not wait again


class Kill(NamedTuple):
    pass


class Exit(NamedTuple):
    code: int


Message = tuple[Any, ...]
_TYPES = {name: kind for name, kind in globals().items() if hasattr(kind, "_fields")}


def encode(message: Message) -> list[Any]:
    return [type(message).__name__, *message]


def decode(data: list[Any]) -> Message:
    message: Message = _TYPES[data[0]](*data[1:])
    return message
