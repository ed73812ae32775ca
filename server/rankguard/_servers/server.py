"""The built-in leader or follower, from its start to MPI_Finalize.

A server never ends the world itself. It tells its supervisor what went wrong and waits to be
ended: an exit or MPI_Abort would set off the other ranks, and hide the first cause.
"""

from __future__ import annotations

import io
import os
import signal
import sys

from rankguard._process.attachment import Attachment, attached
from rankguard._servers import alone, children, open_files
from rankguard._servers.rank import Rank
from rankguard._servers.tree import Severed, Tree
from rankguard._wire import job
from rankguard._wire.channel import abridged

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

_OUTSIDE = (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def main() -> None:
    attachment = attached("server")
    if not attachment.channel:
        sys.exit("rankguard: a server can run only under rankguard --serve")
    _survive_signals(attachment)
    open_files.install()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # a rank may be killed in mid-batch
    try:
        rank = _join(attachment, interface=sys.argv[1] or None)
        attachment.tell("ready")
        if rank.number:
            rank.follow()
        else:
            _lead(rank, has_helper=bool(sys.argv[2]))
    except Severed as error:
        _give_up(attachment, "severed", str(error))
    except MemoryError:
        _give_up(attachment, "broken", "has no memory left for a batch's arguments")
    except Exception as error:
        import traceback

        how = f"raised between batches: {type(error).__name__}: {str(error)[:300]}"
        _give_up(attachment, "broken", how, abridged(traceback.format_exc()))


def _survive_signals(attachment: Attachment) -> None:
    """Slurm may signal every process of a job, and the task needs its ranks to save.

    The supervisor started us with these blocked, so that none came too early.
    """

    def restore() -> None:
        for signum, handler in earlier.items():
            if signal.getsignal(signum) is report:
                signal.signal(signum, handler)

    def report(signum: int, _: object) -> None:
        attachment.tell("signal", signum)

    caught = [signum for signum in _OUTSIDE if signal.getsignal(signum) != signal.SIG_IGN]
    earlier = {signum: signal.signal(signum, report) for signum in caught}
    os.register_at_fork(after_in_child=restore)
    attachment.shield()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _join(attachment: Attachment, interface: str | None) -> Rank:
    try:
        import mpi4py

        mpi4py.rc.initialize = False
        mpi4py.rc.finalize = True
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        _give_up(attachment, "no-mpi", str(error).partition("\n")[0])
    _wait_for_all(attachment, "library", MPI.get_vendor()[0])
    if not MPI.Is_initialized():
        MPI.Init_thread()
    if MPI.COMM_WORLD.size != job.size():
        _give_up(attachment, "wrong-size", MPI.COMM_WORLD.size)
    _wait_for_all(attachment, "initialized")
    comm = MPI.COMM_WORLD.Dup()  # so that our messages never meet the user's
    alone.forget_launcher()
    children.install()
    return Rank(comm, Tree(comm, interface), attachment)


def _wait_for_all(attachment: Attachment, *milestone: object) -> None:
    attachment.tell(*milestone)
    assert attachment.channel
    attachment.channel.receive()


def _lead(rank: Rank, has_helper: bool) -> None:
    from rankguard._servers.leader import Leader

    leader = Leader(rank)
    os.register_at_fork(after_in_child=leader.abandon)
    leader.serve()
    rank.attachment.tell("idle")
    if has_helper:
        # Only now, so that no batch ever shares its process with ZeroMQ's threads.
        from rankguard._servers.stop import await_stop

        await_stop()
    else:
        leader.await_stop()
    rank.tree.send_down("exit")


def _give_up(attachment: Attachment, *message: object) -> NoReturn:
    attachment.tell(*message)
    assert attachment.channel
    try:
        while True:
            attachment.channel.receive()
    finally:
        os._exit(1)
