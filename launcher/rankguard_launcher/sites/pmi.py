"""A relay between a rank and its launcher's PMI descriptor (MPICH and its kin).

If the launcher saw a rank abort, or die before MPI_Finalize, it would kill every rank at once and
choose the exit code itself. So we keep the descriptor, turn an abort into an ordinary failure, and
say the last word ourselves.
"""

import contextlib
import os
import re
import socket
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from rankguard_launcher.model import codes
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sites import placement
from rankguard_launcher.system.link import Stream
from rankguard_launcher.system.loop import Loop

if TYPE_CHECKING:
    from rankguard_launcher.system.parent_link import Parent

_FINALIZE = {1: b"cmd=finalize\n", 2: b"13    cmd=finalize;"}

has_asked = False  # this process, of its own launcher


def own_descriptor() -> int | None:
    """For a process that a launcher has started."""
    try:
        return socket.socket(fileno=int(os.environ["PMI_FD"])).detach()
    except (KeyError, ValueError, OSError):
        return None


def _connection(fd: int | None) -> socket.socket | None:
    return None if fd is None else socket.socket(fileno=os.dup(fd))


def _kvs_name() -> str:
    """Hydra's name for this launch, which it puts in no variable."""
    global has_asked
    if sock := _connection(own_descriptor()):
        has_asked = True
        with sock, contextlib.suppress(OSError):
            sock.settimeout(60)
            sock.sendall(b"cmd=get_my_kvsname\n")
            if name := re.search(rb"kvsname=(\S+)", sock.recv(4096)):
                return name[1].decode()
    raise Refusal(
        "the ranks cannot find each other: PMI_RANK is set, but PMI_FD does not answer. "
        "Put rankguard in front of the launcher instead.",
        codes.CANNOT_START,
    )


def hang_up(fd: int | None, version: int) -> None:
    """Finalize, in the version in which something has been said; 0 if nothing has."""
    if version and (sock := _connection(fd)):
        with sock, contextlib.suppress(OSError):
            sock.settimeout(0.25)
            sock.sendall(_FINALIZE[version])
            while (reply := sock.recv(4096)) and b"finalize" not in reply:
                pass


async def release_hydra(loop: Loop, fd: int | None, code: int, after: float) -> None:
    """MPICH's mpiexec waits for a missing rank for ever, but exits with an abort's code at once.

    It also kills every rank that it can reach, so those get `after` seconds to finish first.
    """
    if code:
        await loop.sleep(after)
        if sock := _connection(fd):
            with sock, contextlib.suppress(OSError):
                sock.settimeout(0.25)
                sock.sendall(b"cmd=abort exitcode=%d\n" % code)


class PmiRelay:
    def __init__(
        self,
        parent: "Parent",
        environ: dict[str, str],
        on_talk: Callable[[], object],
        on_abort: Callable[[int], object],
    ) -> None:
        """Points `environ` at the relay. The rank is to get `fds`, which the caller then closes."""
        self.unfinalized = self.finalized = self.at_barrier = False
        self._version = 0
        self._pending = b""
        self._on_talk, self._on_abort = on_talk, on_abort
        self._streams: list[Stream] = []
        self._parent, self.fds = parent, dict[int, int]()
        if upstream := _connection(parent.pmi):
            ours, theirs = socket.socketpair()
            self.fds[parent.high_fd()], environ["PMI_FD"] = theirs.detach(), str(parent.high_fd())
            rank, launcher = self._streams = [Stream(parent.loop, s) for s in (ours, upstream)]
            parent.keep_joined(rank, launcher)
            rank.on_data, launcher.on_data = self._from_rank, self._from_launcher
            launcher.on_close = rank.close

    def drain(self) -> None:
        for stream in self._streams:
            stream.drain()

    def rank_is_gone(self) -> None:
        for stream in self._streams:
            stream.close()

    close = rank_is_gone

    async def finish(self) -> None:
        self.rank_is_gone()
        hang_up(self._parent.pmi, self._version * self.unfinalized)

    def _from_launcher(self, data: bytes) -> None:
        self.at_barrier = False
        self._streams[0].write(data)
        self._on_talk()

    def _from_rank(self, data: bytes) -> None:
        """Only whole commands go on, so that ours never follows half of one."""
        self._pending += data
        while command := self._next_command():
            if b"cmd=abort" in command[:16]:
                code = re.search(rb"exitcode=(-?\d+)", command)
                self._on_abort(int(code[1]) if code else 1)
                continue
            self._version = self._version or (2 if b"pmi_version=2" in command else 1)
            self.finalized = b"cmd=finalize" in command[:20]
            if self.unfinalized == self.finalized:
                self.unfinalized = not self.finalized
                self._parent.notes.add(pmi_version=self._version * self.unfinalized)
            self.at_barrier = b"cmd=barrier_in" in command[:20] or b"cmd=kvs-fence" in command[:20]
            self._streams[1].write(command)
            self._on_talk()

    def _next_command(self) -> bytes:
        length = self._pending[:6].strip()
        if length.isdigit():  # version 2
            end = 6 + int(length) if 6 + int(length) <= len(self._pending) else 0
        else:
            end = self._pending.find(b"\n") + 1
        command, self._pending = self._pending[:end], self._pending[end:]
        return command


def launch_name(place: placement.Place, environ: Mapping[str, str]) -> str:
    """A name that all ranks of one launch share, and no other launch that runs now."""

    def ids(launcher: str) -> list[str]:
        return [environ[name] for name in placement.LAUNCH_IDS[launcher] if name in environ]

    if place.launcher == "slurm":
        names = ["CLUSTER_NAME", "JOB_ID", "STEP_ID", "RESTART_COUNT"]
        parts = [environ.get(f"SLURM_{name}", "0") for name in names]
    elif place.launcher == "openmpi":  # before version 5 the namespace has only 16 bits
        names = ["PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"]
        parts = [environ.get(name, "")[:64] for name in names]
        if environ.get("JSM_NAMESPACE_SIZE") == str(place.size):  # it counts within one LSF job
            parts += ids("jsrun")
    elif place.launcher in placement.LAUNCH_IDS:
        parts = ids(place.launcher)
    elif "PMI_FD" not in environ and "PALS_APID" in environ:
        parts = ids("PALS")
    else:
        parts = [name := _kvs_name()]
        if re.fullmatch(r"kvs_\d+_\d+", name):  # Intel MPI's holds only a pid
            parts += filter(None, [environ.get("I_MPI_HYDRA_UUID")])
        elif not name.startswith("kvs_"):  # Flux's job ids are those of one instance
            parts += ids("Flux")
    return "".join(c if c.isalnum() else "-" for c in "-".join([place.launcher, *parts]))[:200]
