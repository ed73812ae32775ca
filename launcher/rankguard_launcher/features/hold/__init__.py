"""A job with --hold: telling clients where its world is, renewing it, and ending with its owner."""

import contextlib
import os
import signal
import socket
from typing import Any

from rankguard_launcher.drivers.hub.hub import Hub
from rankguard_launcher.drivers.hub.plugin import HubPlugin
from rankguard_launcher.model import protocol as p
from rankguard_launcher.rules.run import stages
from rankguard_launcher.system.link import Link, json_line


class Hold(HubPlugin):
    def __init__(self, hub: Hub) -> None:
        super().__init__(hub)
        self._runtime, self._run, self._post = runtime, run, post = hub.runtime, hub.run, hub.post
        self._ticket: dict[str, Any] = {}
        self._attempt: object = None  # the attempt that it is of
        self._askers: list[Link] = []
        self._to_owner: socket.socket | None = None  # outlasts the link, which ends at a hang-up
        if (fd := run.settings.owner) is not None:
            self._to_owner = socket.socket(fileno=os.dup(fd))
            owner = Link(runtime.loop, socket.socket(fileno=fd))
            owner.on_message = lambda data: self.answer(owner, p.Locate(*data[1:]))
            why = "the process that had started the world left it"
            owner.on_close = lambda: post(p.Signalled(signal.SIGKILL, again=True, why=why))
        self._beat()

    def hear(self, rank: int, event: p.Message) -> None:
        if not isinstance(event, p.WorldHeld):
            return
        self._ticket = event.ticket | {"peer_timeout": self._run.settings.peer_timeout}
        self._attempt = self._run.attempt
        while self._askers:
            self._askers.pop().send(self._ticket)
        if self._run.settings.owner is None and not self._run.restarts:
            job, size = event.ticket["job"], event.ticket["size"]
            self._runtime.say(f"holding a world of {size}: rankguard.connect(job={job!r})")

    def answer(self, link: Link, question: p.Message) -> bool:
        """The answer is a ticket, as soon as there is one; or why there will be none."""
        run = self._run
        if not isinstance(question, p.Locate):
            return False
        if question.is_renewed and not run.form.in_front:
            link.send("the ranks cannot restart. Put rankguard in front of the launcher")
        elif question.is_renewed:
            self._attempt = None
            self._post(stages.RestartCalled())
            self._keep_waiting(link)
        elif self._attempt is run.attempt and not run.attempt.work_is_over:
            link.send(self._ticket)
        else:
            self._keep_waiting(link)
        return True

    def _keep_waiting(self, link: Link) -> None:
        self._askers.append(link)
        link.send(self._heartbeat)

    @property
    def _heartbeat(self) -> list[Any]:
        return ["heartbeat", self._run.settings.peer_timeout]

    def _beat(self) -> None:
        """By this, a client that waits can tell a slow start or end from a frozen hub."""
        for link in self._askers:
            link.send(self._heartbeat)
        if self._to_owner:
            with contextlib.suppress(OSError):  # the owner reads only while it waits
                self._to_owner.send(json_line(self._heartbeat), socket.MSG_DONTWAIT)
        self._runtime.loop.later(self._run.settings.ping_interval, self._beat)
