"""Meeting at --rdzv-endpoint. The host that it leads to listens there, and the others call."""

import contextlib
import os
import socket
from collections.abc import Callable
from math import inf
from typing import TypeVar

from rankguard._wire import net
from rankguard_launcher.model import codes, text
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sites import keys
from rankguard_launcher.system import background
from rankguard_launcher.system.loop import Loop
from rankguard_launcher.system.runtime import Runtime

T = TypeVar("T")
_PATIENCE, _LONGEST_PATIENCE = 2.0, 16.0  # for one call
_SAY_AFTER = 30.0


class Listener:
    """A listener for those who hold the key. They wait until someone serves it."""

    def __init__(self, loop: Loop, secret: bytes, interface: str | None, port: int = 0) -> None:
        self.secret, self.callers = secret, list[socket.socket]()
        self._loop, self._interface, self._port = loop, interface, port
        self._accept: Callable[[socket.socket], object] = self.callers.append
        self._gate: net.Gate | None = None
        self.address = self._open()

    def serve(self, accept: Callable[[socket.socket], object]) -> None:
        self._accept = accept
        while self.callers:
            accept(self.callers.pop(0))

    def lend_port(self) -> None:
        """With torchrun's --master-port, the same one is rank 0's while the ranks run."""
        if os.environ.get("MASTER_PORT") == str(self._port):
            self.close()

    def reopen(self) -> None:
        with contextlib.suppress(OSError):  # the hosts that are there can do without
            self._gate or self._open()

    def close(self) -> None:
        if self._gate:
            self._loop.forget(self._gate.fileno())
            self._gate.close()
            self._gate = None

    def _open(self) -> "net.Address":
        self._gate = gate = net.Gate(self.secret, self._interface, self._port)
        self._loop.watch(gate.fileno(), lambda: [self._accept(sock) for sock in gate.admit()])
        return gate.address


class Endpoint:
    def __init__(self, runtime: Runtime, settings: Settings, key: keys.Key) -> None:
        assert settings.rdzv_endpoint
        self._host, self._port = settings.rdzv_endpoint
        self._runtime, self._loop, self._settings, self._key = runtime, runtime.loop, settings, key
        self.name = text.endpoint(self._host, self._port)
        self._listener: Listener | None = None
        self._obstacle = ""  # to listening

    async def meet(self, number: int | None, calls: "Calls") -> Listener | socket.socket:
        """Host 0 listens in any case: the name may be a proxy's, or not yet known to it."""
        while await calls.are_due():
            if number == 0:
                self._listen()
            is_here = False
            try:
                address = await self._aside(self._resolve)
                if (is_here := _is_here(address["ips"])) and self._listen():
                    break
                sock = await self._dial(address, calls.patience)
            except OSError as error:
                calls.note(error)
                if is_here and number == 0 and calls.patience > 2 * _PATIENCE:
                    why = f"cannot listen at {self.name}: {self._obstacle}. Choose another port."
                    raise Refusal(why, codes.CANNOT_START) from None
                sock = None
            if self._listener and self._listener.callers:  # so the endpoint leads here
                if sock:
                    sock.close()
                break
            if sock:
                if self._listener:
                    self._listener.close()
                    self._listener = None
                return sock
        assert self._listener
        return self._listener

    async def call(self) -> socket.socket:
        calls = Calls(self._runtime, self._settings, self.name)
        while await calls.are_due():
            try:
                sock = await self._dial(await self._aside(self._resolve), calls.patience)
                break
            except OSError as error:
                calls.note(error)
        return sock

    def tell(self, line: bytes) -> None:
        """Whoever listens there, if anyone does. It blocks."""
        with (
            contextlib.suppress(OSError),
            net.dial(self._resolve(), self._key.secret, _PATIENCE) as sock,
        ):
            sock.sendall(line)

    async def fetch(self) -> bytes:
        """The one line that the host there has for every caller."""

        def read() -> bytes:
            with sock, sock.makefile("rb") as stream:
                sock.settimeout(self._settings.startup_timeout)
                return stream.readline()

        sock = await self.call()
        with contextlib.suppress(OSError):
            if (line := await self._aside(read)).endswith(b"\n"):
                return line
        raise Refusal(f"the job at {self.name} ended before this rank had joined it", codes.LOST)

    def open(self) -> Listener:
        if not self._listen():
            raise Refusal(f"cannot listen at {self.name}: {self._obstacle}", codes.CANNOT_START)
        assert self._listener
        return self._listener

    def _listen(self) -> bool:
        try:
            self._listener = self._listener or Listener(
                self._loop, self._key.secret, None, self._port
            )
        except OSError as error:
            self._obstacle = os.strerror(error.errno or 0)
        return bool(self._listener)

    def _resolve(self) -> "net.Address":
        found = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
        return net.at_endpoint(list(dict.fromkeys(str(entry[4][0]) for entry in found)), self._port)

    async def _dial(self, address: "net.Address", patience: float) -> socket.socket:
        try:
            return await self._aside(lambda: net.dial(address, self._key.secret, patience))
        except net.WrongKey:
            who = f"whatever listens at {self.name} does not have this host's key"
            if not self._key.is_given:
                raise Refusal(f"{who}, which is from its state folder. {keys.HOW}") from None
            advice = "Give all hosts of a job the same key, and each job a port of its own."
            raise Refusal(f"{who}. {advice}", codes.CANNOT_START) from None

    async def _aside(self, chore: Callable[[], T]) -> T:
        """Off the loop, which a signal ends meanwhile, and which may have our own call to take."""
        try:
            return await background.call(self._loop, chore, inf, self._runtime.ending)
        finally:
            self._runtime.leave_if_told()


class Calls:
    """The pace of calls to a host that may not be there yet, until the start-up timeout."""

    def __init__(self, runtime: Runtime, settings: Settings, whom: str) -> None:
        self.patience = _PATIENCE
        self._runtime, self._whom, self._timeout = runtime, whom, settings.startup_timeout
        self._since, self._pause, self._problem = runtime.loop.now, 0.0, ""
        self._has_said = False

    def note(self, error: OSError) -> None:
        self._problem = error.strerror or str(error)
        if isinstance(error, TimeoutError):
            self.patience = min(2 * self.patience, _LONGEST_PATIENCE)

    async def are_due(self) -> bool:
        """Always, in the end, or it raises."""
        runtime, jitter = self._runtime, 0.5 + os.urandom(1)[0] / 255
        await runtime.loop.until(runtime.ending, self._pause * jitter)
        runtime.leave_if_told()
        self._pause, waited = min(self._pause * 1.2 + 0.005, 0.5), runtime.loop.now - self._since
        if waited >= self._timeout:
            why = f"could not reach {self._whom} in {text.duration(self._timeout)}: {self._problem}"
            raise Refusal(f"{why}. Check that host, and the firewall.", codes.TIMED_OUT)
        self.patience = min(self.patience, self._timeout - waited)
        if waited > _SAY_AFTER and not self._has_said:
            self._has_said = True
            runtime.say(f"still waiting for {self._whom}: {self._problem}")
        return True


def _is_here(ips: list[str]) -> bool:
    ours = {ip for _, ip in net.interfaces()} | {"::1", "0.0.0.0"}
    return any(ip in ours or ip.startswith("127.") for ip in ips)
