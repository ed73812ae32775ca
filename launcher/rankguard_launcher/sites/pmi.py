"""A relay between a rank and its launcher's PMI descriptor (MPICH and its kin).

If the launcher saw a rank abort, or die before MPI_Finalize, it would kill every rank at once and
choose the exit code itself. So we keep the descriptor, turn an abort into an ordinary failure, and
say the last word ourselves.
"""

import contextlib
import fcntl
import os
import re
import socket
from collections.abc import Callable, Mapping

from rankguard_launcher.model import codes
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sites import placement
from rankguard_launcher.system.link import Stream
from rankguard_launcher.system.loop import Loop

_FINALIZE = {1: b"cmd=finalize\n", 2: b"13    cmd=finalize;"}
_HIGH_FD = 873  # out of the way of a script's own redirections, such as flock's 200
_asked = False


def _descriptor(environ: Mapping[str, str]) -> socket.socket | None:
    try:
        return socket.socket(fileno=os.dup(int(environ["PMI_FD"])))
    except (KeyError, ValueError, OSError):
        return None


def _kvs_name(environ: Mapping[str, str]) -> str:
    """Hydra's name for this launch, which it puts in no variable."""
    global _asked
    if sock := _descriptor(environ):
        _asked = True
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


def hang_up(environ: Mapping[str, str], version: int = 0) -> None:
    """Finalize, if anything was said and the rank has not done so itself."""
    if (version or _asked) and (sock := _descriptor(environ)):
        with sock, contextlib.suppress(OSError):
            sock.settimeout(0.25)
            sock.sendall(_FINALIZE[version or 1])
            while (reply := sock.recv(4096)) and b"finalize" not in reply:
                pass


async def release_hydra(loop: Loop, code: int, after: float) -> None:
    """MPICH's mpiexec waits for a missing rank for ever, but exits with an abort's code at once.

    It also kills every rank that it can reach, so those get `after` seconds to finish first.
    """
    if code and placement.detect(os.environ).launcher == "pmi":
        await loop.sleep(after)
        if sock := _descriptor(os.environ):
            with sock, contextlib.suppress(OSError):
                sock.settimeout(0.25)
                sock.sendall(b"cmd=abort exitcode=%d\n" % code)


class PmiRelay:
    def __init__(
        self,
        loop: Loop,
        environ: dict[str, str],
        on_talk: Callable[[], object],
        on_abort: Callable[[int], object],
    ) -> None:
        """Points `environ` at the relay. Call `spawned` once the rank has started with it."""
        self.unfinalized = self.finalized = self.at_barrier = False
        self._version = 0
        self._pending = b""
        self._on_talk, self._on_abort = on_talk, on_abort
        self._streams: list[Stream] = []
        if upstream := _descriptor(environ):
            os.set_inheritable(int(environ["PMI_FD"]), False)
            ours, theirs = socket.socketpair()
            lowest = min(_HIGH_FD, os.sysconf("SC_OPEN_MAX") - 11)
            with theirs:
                self._theirs = fcntl.fcntl(theirs, fcntl.F_DUPFD, lowest)
            environ["PMI_FD"] = str(self._theirs)
            rank, launcher = self._streams = [Stream(loop, ours), Stream(loop, upstream)]
            rank.on_data, launcher.on_data = self._from_rank, self._from_launcher
            launcher.on_close = rank.close

    def spawned(self) -> None:
        if self._streams:
            os.close(self._theirs)

    def drain(self) -> None:
        for stream in self._streams:
            stream.drain()

    def rank_is_gone(self) -> None:
        for stream in self._streams:
            stream.close()

    close = rank_is_gone

    async def finish(self) -> None:
        self.rank_is_gone()
        if self.unfinalized or not self._version:
            hang_up(os.environ, self._version)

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
            self.unfinalized = not self.finalized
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
        parts = [name := _kvs_name(environ)]
        if re.fullmatch(r"kvs_\d+_\d+", name):  # Intel MPI's holds only a pid
            parts += filter(None, [environ.get("I_MPI_HYDRA_UUID")])
        elif not name.startswith("kvs_"):  # Flux's job ids are those of one instance
            parts += ids("Flux")
    return "".join(c if c.isalnum() else "-" for c in "-".join([place.launcher, *parts]))[:200]
