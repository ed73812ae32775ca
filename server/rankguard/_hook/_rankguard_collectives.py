"""Tells the supervisor how far this process has come in PyTorch's process groups.

While there is a default group, one thread sleeps on one connection, and answers when it is asked.
It needs the GIL, so its silence is evidence too. All that it reads is private to PyTorch: what is
not as we expect is reported as trouble, and the supervisor does without.

Up to PyTorch 2.14, NCCL has a flight recorder of its own, whose entries hold CUDA events. To dump
them queries those, which would break a graph's capture. So that is done only in a job that is being
ended. Every other recorder is plain memory, and is safe to read at any time.

Nothing wraps a collective. So a step costs nothing, and DDP's collectives count too, though they
never pass through Python.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import atexit
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STOP_WAIT = 2.0
_witness: "_Witness | None" = None


def install() -> None:
    watch = sys.modules["_rankguard_watch"]
    if watch.role == "task":
        return
    c10d: Any = sys.modules["torch.distributed.distributed_c10d"]
    set_default_group = getattr(c10d, "_update_default_pg", None)
    if not set_default_group:
        sock = watch.call("collectives")
        sock.sendall(b'{"trouble": "it has no _update_default_pg"}\n', _socket.MSG_NOSIGNAL)
        sock.close()
        return

    def _update_default_pg(group: "Any") -> None:
        global _witness
        _stop()
        set_default_group(group)
        try:
            if group is not None:
                sys.modules["_rankguard_crashes"].watch()
                _witness = _Witness(watch.call("collectives"), c10d, group.rank())
        except Exception:  # the job is over, or there is no thread to be had
            pass

    c10d._update_default_pg = _update_default_pg
    atexit.register(_stop)  # a thread that is in C++ as Python exits would abort the process
    os.register_at_fork(after_in_child=_forget)


def _stop() -> None:
    global _witness
    witness, _witness = _witness, None
    if witness:
        witness.stop()


def _forget() -> None:
    global _witness
    witness, _witness = _witness, None
    if witness:
        witness.line.close()


class _Witness:
    def __init__(self, line: "_socket.socket", c10d: "Any", rank: int) -> None:
        self.line, self._c10d, self._rank = line, c10d, rank
        self._native = sys.modules["torch"]._C._distributed_c10d
        self._dumps = sys.modules["json"].dumps
        self._thread = _thread.get_ident()  # the one that has made the group
        self._counts: dict[str, int] = {}
        self._backends: set[str] = set()
        self._moved_at = 0.0  # when the counts were last seen to have changed
        self._running = _thread.allocate_lock()
        self._running.acquire()
        line.settimeout(None)
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, range(1, _signal.SIGRTMIN - 2))
        try:  # signals stay with the program's own threads
            _thread.start_new_thread(self._serve, ())
        except BaseException:
            line.close()
            raise
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)

    def stop(self) -> None:
        """After its last words, since the groups that it would read are about to go."""
        try:
            self.line.shutdown(_socket.SHUT_RD)
        except OSError:
            return
        self._running.acquire(timeout=_STOP_WAIT)

    def _serve(self) -> None:
        try:
            while True:
                question = self.line.recv(1)
                answer = self._dumps(self._answer(question)).encode()
                self.line.sendall(answer + b"\n", _socket.MSG_NOSIGNAL)
                if not question:
                    break
        except Exception:  # the supervisor is gone
            pass
        finally:
            self.line.close()
            self._running.release()

    def _answer(self, question: bytes) -> "dict[str, Any]":
        """To `c` the counts; to `p` also the recent past, for the pace; to `w` whom it waits for;
        and to `a` all there is, since the job is being ended."""
        answer: dict[str, Any] = {"rank": self._rank, "to": question.decode()}
        try:
            groups = {group.group_name: group for group in list(self._c10d._world.pg_map)}
            counts = {name: _count_of(group) for name, group in groups.items()}
        except Exception as error:
            return dict(answer, trouble=repr(error))
        before, self._counts = self._counts, counts
        self._moved_at = self._moved_at if counts == before else time.time()
        messages = sys.modules.get("_rankguard_messages")
        answer["counts"], answer["sent"] = counts, messages.count if messages else 0
        try:
            if counts.keys() != before.keys():
                self._backends |= _backends_of(groups.values())
            if question in (b"a", b"w"):
                answer["dumps"] = self._dump()
                answer["dumps"] += self._dump_old_nccl(True) if question == b"a" else []
                frame = sys._current_frames().get(self._thread)
                answer["messages"] = messages.awaited(frame, self._c10d) if messages else []
            elif not question:  # the program has left the group, perhaps for a peer's failure
                may_matter = answer["sent"] or hasattr(sys, "last_value")  # it has raised
                answer["dumps"] = self._dump() if may_matter else []
            elif question == b"p":
                started = time.thread_time()
                answer["dumps"] = self._dump()
                answer["took"] = time.thread_time() - started
            elif counts == before:  # NCCL's counts leave sends out, and this does not
                answer["open"], answer["moved_at"] = self._dump(only_open=True), self._moved_at
                answer["status"] = self._dump_old_nccl(False)
        except Exception:  # the counts will do
            pass
        return answer

    def _dump(self, only_open: bool = False) -> "list[str]":
        """With no frames: to name those, PyTorch would import its compiler."""
        dump = getattr(self._native, "_dump_fr_trace", None)
        if not dump:
            return []
        if "backend" not in (dump.__doc__ or "").partition("\n")[0]:
            return [dump(True, False, only_open).hex()]
        return [dump(True, False, only_open, name).hex() for name in sorted(self._backends)]

    def _dump_old_nccl(self, entries: bool) -> "list[str]":
        if "nccl" not in self._backends:
            return []
        if entries:
            # Or this thread's first call into CUDA would make a context on device 0.
            native = sys.modules["torch"]._C
            devices = range(native._cuda_getDeviceCount())
            used = list(filter(native._cuda_hasPrimaryContext, devices))
            if not used:
                return []
            native._cuda_setDevice(used[-1])
        return [self._native._dump_nccl_trace(entries, False, False).hex()]


def _count_of(group: "Any") -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # PyTorch 2.6, if the program has named no backend
        backends = map(group._get_backend, group._device_types)
        return max(int(backend._get_sequence_number_for_group()) for backend in backends)


def _backends_of(groups: "Any") -> "set[str]":
    """By their own names: what a program asks for as "nccl" is "nccl2" from PyTorch 2.15."""
    return {group._get_backend(one).name() for group in groups for one in group._device_types}
