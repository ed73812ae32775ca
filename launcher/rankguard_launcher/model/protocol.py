"""Everything that supervisors and the hub say to each other. On the wire it is JSON, never pickle.

A code is always as a shell would give it: the exit status, or 128+N for signal N.

A message travels as a list: its name, and then its fields in order. So a new field goes last and
has a default. Fields and kinds that a release does not know are ignored. Raise VERSION for a change
that an older release cannot safely ignore. Joined, Failed, Exit, From and To stay: they say so.
"""

from collections.abc import Sequence
from typing import Any

from rankguard_launcher.model.data import Data

VERSION = 5
WELCOME_WAIT = 60  # seconds, after which a supervisor that has had no answer leaves
HUB = -1  # in place of a rank: the process in front, a subcommand, or everyone
HERE = -2  # the driver of the rules that are speaking
# How a rank waits: at its launcher's barrier, as in MPI_Finalize; spinning in the MPI library;
# asleep for a long while; or busy where the kernel does not let us look.
AT_BARRIER, IN_MPI, IDLE, UNSEEN = "at the barrier", "in MPI", "idle", "unseen"
# What may count as progress. rules/attempt/sources.py says which of them does.
PATTERN, HEARTBEATS, FILE = "matching lines", "heartbeats", "the stall file"
COLLECTIVES, OUTPUT, MAIN_OUTPUT = "collectives", "output", "the main thread's output"
# Why ranks are surveyed: for a subcommand; for their pace; as the job gets TERM; or to find who
# holds up a job that is ending, that may go on, in which a collective has timed out, or in which
# a rank has long been in MPI_Finalize.
STATUS, STACKS, NATIVE, PACE, BEFORE_TERM = "status", "stacks", "native", "pace", "before TERM"
MPI_PACE, THROTTLING = "MPI's pace", "throttling"
OF_HANGS = STALLED, WARNING, TIMEOUT, STRANDED = "stalled", "warning", "timeout", "stranded"
# The seconds that a supervisor may take over each.
SURVEY_TIME: dict[str, float] = {STATUS: 0.7, STACKS: 0.7, NATIVE: 20, PACE: 2, BEFORE_TERM: 1}
SURVEY_TIME |= {STALLED: 5, WARNING: 5, TIMEOUT: 2, STRANDED: 7, MPI_PACE: 1, THROTTLING: 2}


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


class Event(Message):
    """Goes to the hub."""


class Order(Message):
    """Goes to supervisors."""


# Events: from a supervisor to the hub.


class Joined(Event):
    rank: int
    size: int
    host: str
    machine: str  # differs between hosts, even if their names do not
    serve: bool | None = None  # None if the hub has the command line
    free_port: int = 0
    slurm_job: str | None = None
    version: int = VERSION
    release: str = ""
    ranks_here: int = 1  # those on its host, which share one connection to the hub
    node: str = ""  # what the scheduler or the launcher calls its host
    next_port: int = 0  # rank 0's choice for the attempt after this, which standbys must know
    address: str = ""  # its host's, if the user has given one


class Ping(Event, Order):
    """The hub sends it and supervisors answer, so that silence means something."""


class EnteredMpiInit(Event):
    """The rank has come to MPI_Init."""


class FinishedMpiInit(Event):
    """The built-in server has come out of MPI_Init."""


class Ready(Event):
    """The rank's server or command has joined the job."""


class Failed(Event):
    """A set-up error or a failed probe."""

    kind: str
    code: int
    message: str
    detail: str = ""
    hint: str = ""


class Ended(Event):
    role: str  # "task", "helper", or "rank": a server or the command itself
    code: int
    how: str = ""
    detail: str = ""
    gone: bool = True  # False: it has failed, and has yet to exit
    ours: bool = False  # it followed our clean-up TERM or KILL
    by_peer: bool = False  # it looks like the result of a peer's death
    batch: str | None = None  # the failed batch whose error it let out
    unfinalized: bool = False
    finalized: bool = False
    absent: bool = False  # it never joined the MPI world, and has left no process that could
    inner_rank: int | None = None  # the one that failed, if the command is a launcher itself
    timed_out: bool = False  # it gave up waiting for a peer, in a collective or a store


class Failing(Event):
    """A hint: the rank's program has begun to exit with an error."""

    code: int
    how: str
    detail: str
    by_peer: bool
    own: bool  # it is the process that we started, so nothing can handle its failure
    told: bool = True  # False: we have only its output to go by
    timed_out: bool = False


class AbortedWithZero(Event):
    """The rank has called MPI_Abort with 0, which ends the job and is no failure."""


class WrapperWentOn(Event):
    """That program has exited, and its wrapper runs on."""


class Waiting(Event):
    how: str  # empty: it works


class RollCallAnswer(Event):
    """The answer to a roll call: every failure on this rank so far has been reported."""

    for_hint: bool = False


class Connected(Event):
    """The task has connected."""


class BatchFailed(Event):
    batch: str
    traceback: str
    skips: bool
    rank: int | None = None  # if not the sender's


class BatchDrained(Event):
    batch: str


class BatchSeen(Event):
    batch: str


class Interrupt(Event, Order):
    """A client's batches are to stop, up to this one."""

    client: int
    number: int


class InterruptIgnored(Event, Order):
    """The rank is still in such a batch. The hub adds which rank, for the client."""

    client: int
    number: int
    rank: int = 0
    host: str = ""


class WorldHeld(Event):
    """With --hold: how a client attaches."""

    ticket: dict[str, Any]


class Idle(Event):
    """The leader has run all that the task queued."""


class Signalled(Event):
    signum: int
    again: bool = False  # a second Ctrl-C, or `rankguard stop --kill`
    why: str = ""  # the cause's message, if we know more than the signal's name
    by_slurm: bool = False  # which may be sending it to the programs too


class Noticed(Event):
    reason: str
    signum: int | None = None
    by_slurm: bool = False


class StepFrozen(Event):
    step: int | None
    heard: bool  # something on this rank can receive a notice


class NoticeHeeded(Event):
    """should_stop() gave True, or a notice was passed on as a signal."""


class Progress(Event):
    advanced: bool
    busy: bool
    source: str = ""  # empty for what always counts: a batch, a piece of a value, the stall file
    step: int | None = None  # for --metrics


class ProcessGroup(Event):
    """The rank has a process group of PyTorch's that we can read, or no longer."""

    on: bool


class Imported(Event):
    """The rank's program has imported rankguard, so it may yet heartbeat."""


class ColdStart(Event):
    """With --warm: the rank has had to load some or all of its program anew."""

    why: str


class AdapterFailed(Event):
    """One of our adapters does not fit the installed version of its library, and does nothing."""

    library: str
    why: str


class ServerRaised(Event):
    """A hint: a task has raised in another's server, which lives on. Empty as the next begins."""

    how: str
    detail: str


class LongAtBarrier(Event):
    """The rank has waited at its launcher's barrier for a while, as in MPI_Finalize."""


class TimeInMpi(Event):
    """With --trace-mpi, as the rank ends."""

    share: float


class Warn(Event):
    """A warning that many ranks may have. The first on each topic is shown."""

    topic: str
    text: str


class Phases(Event, Order):
    names: list[str]  # outermost first
    stall_timeout: float | None


class Paused(Event, Order):
    """Sent both ways: the job is suspended, or resumed."""

    paused: bool


class Lost(Event):
    message: str
    silent: bool = False  # False: it is known to have died
    reachable: bool = False  # only its guard died, and it still takes orders
    alone: bool = False  # it may still run, and will end its rank by itself


class NeedsTime(Event):
    """The rank has work on its way out, and may need until the shutdown deadline."""

    needs: float = 0  # seconds from now, even if that is past the deadline
    is_unfinished: bool = False  # the job's own work goes on, so a signal would cut it short


class CleanedUp(Event):
    left: list[str]  # processes that KILL has not reached, so they may still run
    output_lost: bool = False
    in_doubt: tuple[str, ...] = ()  # files in /dev/shm that may be the job's
    ports: tuple[int, ...] = ()  # rank 0's `free_port` and `next_port`, if an attempt follows
    ended: tuple[str, ...] = ()  # processes that the command had left running, and that we ended
    cut: tuple[str, ...] = ()  # processes that we ended in the middle of their work
    stuck: tuple[str, ...] = ()  # processes that were killed, and that the kernel has yet to free
    unusable: str = ""  # why no attempt may follow on this host


class HardwareEvent(Event):
    """What a GPU or a network port has reported. model/hardware.py has the kinds and the words."""

    device: str  # such as "GPU 3"
    what: str  # such as "fell off the bus (Xid 79)"
    kind: str
    xid: int | None = None
    uuid: str = ""
    host: str = ""  # the hub adds this


class GpusAnswered(Event):
    """After a failure: this rank's GPUs have reported all that they have to."""


class Snapshot(Event):
    survey: int
    facts: dict[str, Any]


# Events that the hub makes itself.


class LauncherExited(Message):
    name: str
    code: int


class AllPaused(Message):
    """No supervisor answers, but every host's kernel does: the job is stopped as a whole."""


class Diagnosed(Message):
    rank: int | None
    why: str
    detail: str
    host: str | None = None  # of an inner launcher's rank
    purpose: str = STALLED
    has_left: bool = False  # that rank
    cycle: Sequence[int] = ()
    waits: Sequence[dict[str, Any]] = ()  # as the record has them
    hint: str = ""


# From a subcommand, as its first message. It may also send Noticed or Signalled.


class Query(Message):
    stacks: bool
    native: bool = False


class Locate(Message):
    """Asks for the ticket of a held world; or for fresh ranks, and then theirs."""

    is_renewed: bool


class Feed(Message):
    """A first message too: the caller wants the job's input on this connection."""


# Orders: from the hub to supervisors.


class Welcome(Order):
    job: dict[str, Any]  # id, attempt, record, run_id, settings, command
    streams: tuple[int, ...] = ()  # the standard streams whose descriptors come with this
    feed: str = ""  # the ticket with which to call for the job's input


class RestartInPlace(Order):
    """In place of Exit: the supervisor stays for another attempt."""

    attempt: int


class Start(Order):
    local_rank: int
    local_size: int
    host_rank: int
    hosts: int
    deputy: bool  # it finishes the record if the hub is lost
    master_port: int
    master_addr: str = ""
    next_port: int = 0
    rank_0_has_moved: bool = False  # since the first attempt


class PeerTimeout(Order):
    """For this attempt. It is shorter if the job has somewhere else to go."""

    seconds: float


class NoRestart(Order):
    """No attempt follows this one, so a rank that is cut off may finish its save."""


class Proceed(Order):
    """Sent twice: when every server has come to MPI_Init, and when every one is out of it.

    One that went in sooner would spin, and starve the rest. One that went on sooner could crash
    a peer: Open MPI 4.1 under srun does not survive a message that comes during MPI_Init.
    """


class Deliver(Order):
    signum: int
    by_slurm: bool = False  # so deliver it only if Slurm does not


class RollCall(Order):
    for_hint: bool = False  # it settles who failed first, and the job goes on


class Release(Order):
    """Let the failing program go on with its exit."""


class Watch(Order):
    """Report whether the rank waits, or stop that."""

    on: bool


class FailBatch(Order):
    batch: str
    rank: int
    host: str
    traceback: str
    skips: bool


class LoseWorld(Order):
    reason: str


class Drain(Order):
    pass


class StopServers(Order):
    pass


class FreezeStep(Order):
    pass


class StopAt(Order):
    step: int | None


class Relay(Order):
    """Pass a signal on to the programs that handle it."""

    signum: int
    is_notice: bool = True
    by_slurm: bool = False


class Survey(Order):
    number: int
    purpose: str


class VerdictSoFar(Order):
    """For a supervisor that may have to finish without the hub."""

    cause: list[Any]
    code: int


class Terminate(Order):
    patience: float = 0  # for work on its way out
    finalized: bool = False  # the MPI world has ended in order, so all ranks are on their way out
    stalled: bool = False  # perhaps on its output, for whose reader we then do not wait again
    has_succeeded: bool = False  # and is not served, so it is waited for as its launcher would
    has_failed: bool = False
    may_restart: bool = False  # another attempt may follow, and need this one's devices


class ShortenGrace(Message):
    """Another attempt may start elsewhere, so the rank must be gone within the cut-off grace."""


class Kill(Order):
    pass


class Exit(Order):
    code: int


class HangUp(Order):
    """The other end is gone, or has given this one up."""

    is_on_purpose: bool = False  # so the other end is alive


# Between the hub and an agent. An order for every rank goes as it is.


class From(Message):
    ranks: list[int]
    event: list[Any]


class To(Message):
    rank: int
    order: list[Any]


# Between the first host and the others, where there is one command on each.
# Also Ping, Paused, FreezeStep and VerdictSoFar.


class HostJoined(Message):
    version: int
    release: str
    host: str
    job: str  # its id, or what stands for its command
    terms: dict[str, str]  # the flags on which all must agree
    number: int | None
    ranks: int
    returns_to: str = ""  # the id of the job that it has been cut off from
    is_spare: bool = False
    id: str = ""  # of this command, for as long as it runs
    address: Any = None  # where the other hosts can call it
    has_endpoint: bool = False  # it listens at --rdzv-endpoint


class HostAdmitted(Message):
    settings: dict[str, Any]
    job_id: str
    host: str  # the hub's
    address: Any = None


class Launch(Message):
    address: Any  # the hub's
    nonce: str  # from which this launch's key is derived
    host: str
    first: int
    count: int
    size: int


class RanksExited(Message):
    """The host's supervisors have."""

    code: int


class Sweep(Message):
    """End whatever is left of a launch. The hub orders this of itself, too."""

    is_whole: bool  # every supervisor has cleaned up after its rank
    grace: float  # from TERM to KILL
    awaits_deaths: bool = True  # False if a supervisor has waited for them in vain already


class HostSwept(Message):
    """That is done."""

    left: tuple[str, ...] = ()  # what KILL did not end


class CheckSpare(Message):
    """The host is about to take another's place. It answers with SpareChecked."""


class SpareChecked(Message):
    problem: str


class JobOver(Message):
    code: int
    words: str


# With restarts, any of those hosts can become the hub. rules/election.py says how.


class JobState(Message):
    """What the next hub's rules begin with. Each host answers with JobStateNoted."""

    version: list[Any]  # the count of hubs before this one, this hub's id, and a count of changes
    voters: list[list[str]]  # hosts' ids: one group, or the old and the new while they change
    gone: list[str]  # voters that are known to have exited
    at_work: list[str]  # hosts on which ranks may be running
    addresses: dict[str, Any]  # by id
    run: dict[str, Any]  # see rules/run/succession.py


class JobStateNoted(Message):
    version: list[Any]


class HostLeaving(Message):
    """The host's command has had a signal, and will never vote for another hub."""

    has_ranks: bool  # if not, the hub lets it go at once, with a HangUp that is on purpose


class RecordCopy(Message):
    """What the next hub's driver begins with. It has only the parts that have changed."""

    parts: dict[str, Any]


class Standing(Message):
    """A host that has no hub tells another how it stands, and gets the same in answer."""

    id: str
    version: list[Any]  # of its JobState
    gone: list[str]
    hub: Any = None  # the address of its hub, if it has one
    is_hub: bool = False
    is_ready: bool = False  # it has no hub and no ranks, and wants to go on
    is_leaving: bool = False


class JobMoved(Message):
    """To whoever calls or listens at the endpoint: the job runs, and its hub is elsewhere."""

    job: str  # as in HostJoined
    address: Any


# Orders that the hub carries out itself.


class Say(Message):
    text: str


class Diagnose(Message):
    """Ask every rank for its stack, and answer with Diagnosed."""

    purpose: str = STALLED


_KINDS = {k.__name__: k for base in (Message, Event, Order) for k in base.__subclasses__()}


def encode(message: Message) -> list[Any]:
    return [type(message).__name__, *message.values()]


def decode(data: list[Any]) -> Message:
    """A kind that we do not know is only a sign of life."""
    kind = _KINDS.get(data[0], Ping)
    return kind(*data[1 : 1 + len(kind.FIELDS)])


def mismatch(supervisor: str, hub: str) -> str:
    return f"this is rankguard {supervisor}, which cannot talk to the job's rankguard {hub}"
