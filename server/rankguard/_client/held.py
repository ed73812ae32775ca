"""The client's side of a held world: finding one, or starting one that is its own."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from rankguard._client.connection import Connection
from rankguard._client.owner_line import OwnerLine
from rankguard._client.printer import Printer
from rankguard._client.transport import DIAL_TIMEOUT, Local, Remote
from rankguard._wire import lines, net

_CLEAN_UP_WAIT = 10  # beyond --peer-timeout, by when ranks that have lost the hub end themselves
_owned: set[Owned] = set()


def _launcher(function: str, *arguments: object) -> list[str]:
    """The working folder stays off the path, where a file could hide one of ours."""
    code = "import sys; sys.path[:] = filter(None, sys.path); import rankguard_launcher.entry as e"
    return [sys.executable, "-c", f"{code}; e.{function}()", *map(str, arguments)]


class Attached:
    """A world that another holds."""

    def __init__(self, job: str) -> None:
        self.job = job
        self._ticket: dict[str, Any] = {}

    def connect(self, is_renewed: bool = False) -> Connection:
        self._ticket = ticket = self._locate(is_renewed)
        self.job, address = ticket["job"], ticket["address"]
        patience = ticket["peer_timeout"]
        way: Local | Remote
        try:
            if address["namespace"] == net.network_namespace():
                way = Local(tuple(ticket["at"]), patience=patience)
            else:
                way = Remote(address, bytes.fromhex(ticket["key"]), patience)
        except BaseException:
            self.end(is_orderly=False)
            raise
        return Connection(way, ticket["size"], Printer(), patience)

    def end(self, is_orderly: bool) -> None:
        """It lives on."""

    def _locate(self, is_renewed: bool) -> Any:
        argv = _launcher("locate", self.job, *["renew"] * is_renewed)
        done = subprocess.run(argv, input="", capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr.strip().removeprefix("rankguard: "))
        return json.loads(done.stdout)


class Owned(Attached):
    """Its rankguard ends the job as soon as our line to it closes."""

    def __init__(self, arguments: Sequence[str]) -> None:
        super().__init__("")
        self._arguments = arguments
        self._process: subprocess.Popen[bytes] | None = None

    def end(self, is_orderly: bool) -> None:
        if self not in _owned:
            return
        assert self._process
        _owned.discard(self)
        try:
            if not (is_orderly and self._ask_to_end()):
                self._line.hang_up()
            self._line.await_exit()
        except TimeoutError as error:
            print(f"rankguard: {error}; killing it", file=sys.stderr)
            self._kill()
        finally:
            self._release()

    def abandon(self) -> None:
        self._line.close()
        self._printer.abandon()

    def _ask_to_end(self) -> bool:
        address, key = self._ticket["address"], bytes.fromhex(self._ticket["key"])
        try:
            with net.dial(address, key, min(DIAL_TIMEOUT, self._line.patience)) as sock:
                lines.send(sock, ("end",))
        except OSError:
            return False
        return True

    def _kill(self) -> None:
        """Our child is the guard. Once the hub is dead, it ends the ranks and writes the record."""
        assert self._process
        _owned.discard(self)
        self._process.send_signal(
            signal.SIGSTOP
        )  # so that it reaps none, and their pids stay theirs
        children = _children_of(self._process.pid) if self._process.returncode is None else []
        for pid in children:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        self._process.send_signal(signal.SIGCONT if children else signal.SIGKILL)

    def _release(self) -> None:
        assert self._process
        self._line.close()
        try:
            self._process.wait(self._line.patience + _CLEAN_UP_WAIT)
        except subprocess.TimeoutExpired:
            self._process.kill()
        finally:
            self._printer.stop()

    def _locate(self, is_renewed: bool) -> Any:
        """One that has ended or is frozen is started anew."""
        with contextlib.suppress(TimeoutError):
            if self in _owned and (ticket := self._ask(is_renewed)):
                return ticket
        self.end(is_orderly=False)
        self._start()
        ticket = None
        try:
            ticket = self._ask(False)
        except TimeoutError as error:
            raise RuntimeError(f"the world did not start: {error}") from None
        finally:
            if not ticket:
                self.end(is_orderly=False)
        if not ticket:
            raise RuntimeError(f"the world did not start:\n{self._printer.last_errors.rstrip()}")
        return ticket

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        self._line = OwnerLine(ours)
        (out, their_out), (err, their_err) = os.pipe(), os.pipe()
        self._printer = Printer({out: 1, err: 2})
        try:
            self._process = subprocess.Popen(  # in a session that a notebook's interrupt spares
                _launcher("own", theirs.fileno(), "--hold", *self._arguments),
                stdin=subprocess.DEVNULL,
                stdout=their_out,
                stderr=their_err,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        finally:
            for fd in (theirs.detach(), their_out, their_err):
                os.close(fd)
        _owned.add(self)

    def _ask(self, is_renewed: bool) -> Any:
        self._printer.expect()
        try:
            answer = self._line.ask("Locate", is_renewed)
        except TimeoutError:
            self._kill()
            self._release()
            raise
        return answer if isinstance(answer, dict) else None


def _children_of(parent: int) -> list[int]:
    children = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as stat:
            if stat.read().rpartition(b")")[2].split()[1:2] == [b"%d" % parent]:
                children.append(int(pid))
    return children


def _abandon_all() -> None:
    while _owned:
        _owned.pop().abandon()


os.register_at_fork(after_in_child=_abandon_all)
