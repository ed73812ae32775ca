"""This host's supervisors, which are forks of its rankguard."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from rankguard._wire import memfd
from rankguard_launcher.drivers import local
from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.sites import keys, placement, tickets
from rankguard_launcher.system.runtime import Runtime


class Crew:
    def __init__(self, runtime: Runtime, settings: Settings, command: list[str]) -> None:
        self.pids: list[int] = []
        self.has_run = False
        self.code = 0  # the highest of the last launch's
        self._runtime, self._settings = runtime, settings
        self._own: dict[str, Any] = {"command": command, "settings": vars(settings)}
        self._own["floor"] = floor = memfd.create("rankguard-floor")
        os.set_inheritable(floor, True)  # or the forks would close it
        local.load_supervisor()  # while the other hosts come

    def start(self, order: p.Launch, secret: bytes, on_gone: Callable[[int], object]) -> None:
        def exited(status: int) -> None:
            self.pids = [pid for pid in self.pids if self._runtime.children.awaits(pid)]
            self.code = max(self.code, status if status >= 0 else codes.LOST)
            running.pop()
            if not running:
                on_gone(self.code)

        ticket = tickets.issue(order.address, keys.derive(secret, order.nonce))
        environ = placement.without_world(os.environ, "openmpi", "pmi")
        environ |= dict.fromkeys(tickets.VARIABLES, ticket)
        timeout, running = self._settings.startup_timeout, list[int]()
        self.code, self.has_run = 0, True
        for rank in range(order.first, order.first + order.count):
            place = placement.Place(rank, order.size, "", order.seat, order.count)
            main = partial(local.supervise, environ, timeout, place, self._own)
            try:
                self.pids.append(self._runtime.children.fork(main, exited))
            except OSError as error:
                self._runtime.say(f"cannot start a process: {error.strerror}. See ulimit -u.")
                self.code = codes.CANNOT_START
                on_gone(self.code)
                running.append(0)  # so that it is not said twice
                return
            running.append(rank)

    def signal(self, signum: int, most: int | None = None) -> None:
        for pid in self.pids[:most]:
            os.kill(pid, signum)
