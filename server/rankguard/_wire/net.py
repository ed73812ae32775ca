"""Authenticated stream sockets between the processes of one job, on one host or many.

A listener is reached through an abstract Unix socket from its own network namespace, and through
TCP from elsewhere. Neither leaves a file behind. Both sides prove that they hold the key before a
byte of the other's is interpreted:

    listener -> nonce          caller -> nonce, proof          listener -> proof

The proofs cover the address that was dialled, so whoever sits at a wrong address cannot pass the
conversation on to the right one. At a port that the user has named they do not, since it may lie
behind a translation of addresses; and there a caller with the wrong key is told so.
"""

from __future__ import annotations

import errno
import fcntl
import hmac
import os
import select
import socket
import struct
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import TypedDict

    class Address(TypedDict):
        namespace: str
        name: str
        ips: list[str]
        port: int


MAX_STRANGERS = 1024  # connections that have not proved themselves; the oldest makes room
_NONCE, _PROOF = 16, 32
_SIOCGIFADDR = 0x8915
_LONGEST_SILENCE = 4 * 32767  # for which the kernel's timers can be set


class WrongKey(ConnectionRefusedError):
    pass


def at_endpoint(ips: list[str], port: int) -> Address:
    """For dialling a gate that was given its port."""
    return {"namespace": "", "name": "", "ips": ips, "port": port}


def network_namespace() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            kernel = boot.read().strip()
    except OSError:  # gVisor has none, and gives each pod a kernel of its own
        kernel = socket.gethostname()
    return f"{kernel}/{os.stat('/proc/self/ns/net').st_ino}"


def interfaces() -> list[tuple[str, str]]:
    """The name and address of each interface that another host might reach."""
    found = []
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            try:
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
            except OSError:  # it has no IPv4 address
                continue
            found.append((name, socket.inet_ntoa(reply[20:24])))
    if os.path.exists("/proc/net/if_inet6"):
        with open("/proc/net/if_inet6") as table:
            for digits, _, _, scope, _, name in map(str.split, table):
                if scope == "00":
                    found.append((name, socket.inet_ntop(socket.AF_INET6, bytes.fromhex(digits))))
    return [(name, ip) for name, ip in found if name != "lo"]


def ip_of(endpoint: object) -> str:
    """The IP address in the result of getsockname or getpeername; empty for a Unix socket."""
    return str(endpoint[0]).removeprefix("::ffff:") if isinstance(endpoint, tuple) else ""


def _proof(key: bytes, side: bytes, ip: str, nonces: bytes) -> bytes:
    return hmac.digest(key, side + nonces + ip.encode(), "sha256")


def _tune(sock: socket.socket) -> socket.socket:
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setblocking(True)
    return sock


def mind_silence(sock: socket.socket, seconds: float) -> None:
    """Have it fail once the other host has not answered for so long. A busy process is no such."""
    if sock.family != socket.AF_UNIX and seconds < _LONGEST_SILENCE:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            sock.setsockopt(socket.IPPROTO_TCP, option, max(int(seconds / 4), 1))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(seconds * 1000) + 1)


def listen_locally() -> tuple[socket.socket, str]:
    name = f"rankguard-{os.urandom(12).hex()}"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind("\0" + name)
    listener.listen(65535)
    listener.setblocking(False)
    return listener, name


class Gate:
    """Lets in the callers that hold the key. Call `admit` whenever `fileno` is readable."""

    def __init__(self, key: bytes, interface: str | None = None, port: int = 0) -> None:
        self._key, self._is_endpoint = key, bool(port)
        self._room = min(MAX_STRANGERS, os.sysconf("SC_OPEN_MAX") // 3)
        ips = [ip for name, ip in interfaces() if interface in (None, name)]
        both = (bool(port) or any(":" in ip for ip in ips)) and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        remote = socket.create_server(("", port), family=family, backlog=65535, dualstack_ipv6=both)
        remote.setblocking(False)
        local, name = listen_locally()
        self.address: Address = {
            "namespace": network_namespace(),
            "name": name,
            "ips": ips,
            "port": remote.getsockname()[1],
        }
        self._listeners = {local.fileno(): local, remote.fileno(): remote}
        self._strangers: dict[int, tuple[socket.socket, bytes]] = {}  # and the nonces so far
        self._poller = select.epoll()
        for fd in self._listeners:
            self._poller.register(fd, select.EPOLLIN)

    def fileno(self) -> int:
        return self._poller.fileno()

    def admit(self, timeout: float = 0) -> list[socket.socket]:
        ready = [fd for fd, _ in self._poller.poll(timeout, MAX_STRANGERS)]
        admitted = [sock for fd in ready if fd in self._strangers and (sock := self._examine(fd))]
        for fd in self._listeners.keys() & ready:
            self._accept(self._listeners[fd])
        return admitted

    def close(self) -> None:
        for sock in (*self._listeners.values(), *(sock for sock, _ in self._strangers.values())):
            sock.close()
        self._poller.close()

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(64):  # then those who wait get a turn, before they are the oldest
            try:
                sock, _ = listener.accept()
            except OSError as error:
                if error.errno == errno.EMFILE and self._strangers:
                    self._release(next(iter(self._strangers))).close()
                return
            if len(self._strangers) >= self._room:
                self._release(next(iter(self._strangers))).close()
            nonce = os.urandom(_NONCE)
            try:
                sock.setblocking(False)
                sock.send(nonce, socket.MSG_NOSIGNAL)
            except OSError:
                sock.close()
                continue
            self._strangers[sock.fileno()] = sock, nonce
            self._poller.register(sock, select.EPOLLIN)

    def _examine(self, fd: int) -> socket.socket | None:
        sock, heard = self._strangers[fd]
        try:
            data = sock.recv(2 * _NONCE + _PROOF - len(heard))
            heard += data
            if data and len(heard) < 2 * _NONCE + _PROOF:
                self._strangers[fd] = sock, heard
                return None
            nonces, proof, ip = heard[: 2 * _NONCE], heard[2 * _NONCE :], ip_of(sock.getsockname())
            ip = "" if self._is_endpoint else ip
            if hmac.compare_digest(proof, _proof(self._key, b"caller", ip, nonces)):
                sock.send(_proof(self._key, b"listener", ip, nonces), socket.MSG_NOSIGNAL)
                return _tune(self._release(fd))
            if self._is_endpoint:
                sock.send(bytes(_PROOF), socket.MSG_NOSIGNAL)
        except OSError:
            pass
        self._release(fd).close()
        return None

    def _release(self, fd: int) -> socket.socket:
        self._poller.unregister(fd)
        return self._strangers.pop(fd)[0]


class _Call:
    """The caller's side of one handshake."""

    def __init__(self, sock: socket.socket, key: bytes, ip: str) -> None:
        self.socket, self._key, self._ip = sock, key, ip
        self._heard = self._expected = b""

    def advance(self) -> bool:
        """Read what has come. True when both sides are proved; OSError if they never will be."""
        wanted = _PROOF if self._expected else _NONCE
        data = self.socket.recv(wanted - len(self._heard))
        if not data:
            raise ConnectionResetError(errno.ECONNRESET, "the connection was turned away")
        self._heard += data
        if len(self._heard) < wanted:
            return False
        if self._expected:
            if hmac.compare_digest(self._heard, self._expected):
                return True
            raise WrongKey(errno.ECONNREFUSED, "something else listens there")
        ours = os.urandom(_NONCE)
        nonces, self._heard = self._heard + ours, b""
        self._expected = _proof(self._key, b"listener", self._ip, nonces)
        self.socket.send(ours + _proof(self._key, b"caller", self._ip, nonces), socket.MSG_NOSIGNAL)
        return False


def dial(address: Address, key: bytes, timeout: float) -> socket.socket:
    """Try all of a listener's addresses at once, and keep the first that proves itself.

    Raises ConnectionRefusedError if every address said that nobody is there.
    """
    targets: list[tuple[int, str | tuple[str, int]]]
    if address["namespace"] == network_namespace():
        targets = [(socket.AF_UNIX, "\0" + address["name"])]
    else:
        families = {False: socket.AF_INET, True: socket.AF_INET6}
        targets = [(families[":" in ip], (ip, address["port"])) for ip in address["ips"]]
    deadline = time.monotonic() + timeout
    errors: list[OSError] = []
    calls: dict[int, _Call] = {}
    poller = select.poll()
    try:
        for family, target in targets:
            try:
                sock = socket.socket(family)
            except OSError as error:  # a host without IPv6
                errors.append(error)
                continue
            sock.setblocking(False)
            if (code := sock.connect_ex(target)) not in (0, errno.EINPROGRESS):
                errors.append(OSError(code, os.strerror(code)))
                sock.close()
                continue
            calls[sock.fileno()] = _Call(sock, key, ip_of(target) if address["name"] else "")
            poller.register(sock, select.POLLIN)
        while calls:
            ready = poller.poll(max(0.0, deadline - time.monotonic()) * 1000)
            if not ready:
                raise TimeoutError(errno.ETIMEDOUT, "no answer")
            for fd, _ in ready:
                try:
                    if calls[fd].advance():
                        return _tune(calls.pop(fd).socket)
                except OSError as error:
                    errors.append(error)
                    poller.unregister(fd)
                    calls.pop(fd).socket.close()
    finally:
        for call in calls.values():
            call.socket.close()
    # A route that does not exist says nothing about the listener; another address's answer does.
    answers: dict[type, int] = {ConnectionResetError: 1, ConnectionRefusedError: 1, WrongKey: 2}
    errors.sort(key=lambda error: answers.get(type(error), 0))
    raise errors[-1] if errors else OSError(errno.ENETUNREACH, "its host has no network address")


def machine() -> str:
    """A name that differs between hosts, even if their own names do not."""
    return f"{socket.gethostname()}/{network_namespace()}"
