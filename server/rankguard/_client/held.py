"""The client's side of a held world: finding one, or starting one that is its own."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from rankguard._client.connection import Connection
from rankguard._client.printer import Printer
from rankguard._client.transport import DIAL_TIMEOUT, Local, Remote
from rankguard._wire import lines, net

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
        if address["namespace"] == net.network_namespace():
            return Connection(Local(tuple(ticket["at"])), ticket["size"], Printer())
        way = Remote(address, bytes.fromhex(ticket["key"]), ticket["peer_timeout"])
        return Connection(way, ticket["size"], Printer())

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
            with contextlib.suppress(OSError):
                if is_orderly:
                    address, key = self._ticket["address"], bytes.fromhex(self._ticket["key"])
                    with net.dial(address, key, DIAL_TIMEOUT) as sock:
                        lines.send(sock, ("end",))
                    self._process.wait()
        finally:
            self._line.close()
            self._process.wait()
            self._printer.stop()

    def abandon(self) -> None:
        self._line.close()
        self._printer.abandon()

    def _locate(self, is_renewed: bool) -> Any:
        """One that has ended is started anew."""
        if self in _owned and (ticket := self._ask(is_renewed)):
            return ticket
        self.end(is_orderly=False)
        self._start()
        try:
            ticket = self._ask(False)
        finally:
            if not self._has_answered:
                self.end(is_orderly=False)
        if not ticket:
            raise RuntimeError(f"the world did not start:\n{self._printer.last_errors.rstrip()}")
        return ticket

    def _start(self) -> None:
        self._line, theirs = socket.socketpair()
        self._line.settimeout(None)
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
        self._has_answered = False
        with contextlib.suppress(OSError, ValueError), self._line.makefile("rb") as stream:
            question = json.dumps(["Locate", is_renewed]) + "\n"
            self._line.sendall(question.encode(), socket.MSG_NOSIGNAL)
            ticket = json.loads(stream.readline())
            self._has_answered = isinstance(ticket, dict)
            return self._has_answered and ticket
        return None


def _abandon_all() -> None:
    while _owned:
        _owned.pop().abandon()


os.register_at_fork(after_in_child=_abandon_all)
