"""A relay between a rank and its launcher's PMIx server (Open MPI). pmi.py says why.

Slurm kills a whole step within milliseconds of a PMIx connection closing unfinalized. A rank's
messages are a 16-byte header and a command byte behind a count. The first command is always a
request for job data, which shows how this version of PMIx packs one; if it looks unfamiliar we
pass bytes on and do nothing else.
"""

import contextlib
import socket
import struct
from collections.abc import Callable

from rankguard_launcher.system.link import Stream
from rankguard_launcher.system.parent_link import Parent

_SCHEME = ";tcp4://127.0.0.1:"
_HEADER = 16
_REQUEST, _ABORT, _FENCE, _FINALIZE = b"\0", b"\1", b"\3", b"\5"
_VARINT_ONE, _INT32_ONE = b"\1", b"\0\0\0\1"
_OPENINGS = [count + _REQUEST for count in (b"\2", _VARINT_ONE, _INT32_ONE)]
_MAX_CONNECTIONS = 64


class PmixRelay:
    def __init__(
        self,
        parent: Parent,
        environ: dict[str, str],
        on_talk: Callable[[], object],
        on_abort: Callable[[int], object],
    ) -> None:
        self.parent, self.loop, self.on_talk, self.on_abort = parent, parent.loop, on_talk, on_abort
        self._under_mpirun = "OMPI_COMM_WORLD_RANK" in environ
        self.finalized = False
        self._calls: list[_Call] = []
        self._listener: socket.socket | None = None
        uris = {
            n: v for n, v in environ.items() if n.startswith("PMIX_SERVER_URI") and _SCHEME in v
        }
        if uris:
            self._port = int(next(iter(uris.values())).rpartition(":")[2])
            self._listener = socket.create_server(("127.0.0.1", 0))
            self._listener.setblocking(False)
            self.loop.watch(self._listener.fileno(), self._accept)
            for name, uri in uris.items():
                environ[name] = f"{uri.rpartition(':')[0]}:{self._listener.getsockname()[1]}"

    @property
    def unfinalized(self) -> bool:
        return any(call.unfinalized for call in self._calls)

    @property
    def at_barrier(self) -> bool:
        return any(call.at_barrier and not call.rank.closed for call in self._calls)

    def drain(self) -> None:
        for call in self._calls:
            call.rank.drain()

    def rank_is_gone(self) -> None:
        """mpirun may crash or hang at exit if a fence still holds a rank that has finalized.

        Only a lost connection takes a rank out of one. srun would answer that with a KILL.
        """
        for call in self._calls:
            if call.unanswered and self._under_mpirun:
                call.server.close()

    def close(self) -> None:
        if self._listener:
            self.loop.forget(self._listener.fileno())
            self._listener.close()

    async def finish(self) -> None:
        for call in self._calls:
            await call.finish()

    def _accept(self) -> None:
        self._calls = [call for call in self._calls if not call.server.closed]
        assert self._listener
        with contextlib.suppress(OSError):
            rank, _ = self._listener.accept()
            if len(self._calls) < _MAX_CONNECTIONS:
                self._calls.append(
                    _Call(self, rank, socket.create_connection(("127.0.0.1", self._port)))
                )


class _Call:
    def __init__(self, relay: PmixRelay, rank: socket.socket, server: socket.socket) -> None:
        for sock in (rank, server):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.unfinalized = False
        self.rank, self.server = Stream(relay.loop, rank), Stream(relay.loop, server)
        self.rank.on_data, self.rank.on_close = self._greet, self._rank_closed
        self.server.on_data, self.server.on_close = self._from_server, self.rank.close
        relay.parent.keep_joined(self.rank, self.server)
        self._relay = relay
        self._pending = self._first = b""
        self._greeting = self._greeted = self.unanswered = self.at_barrier = False

    async def finish(self) -> None:
        if self._greeting:
            await self._relay.loop.until(lambda: self._greeted or self.server.closed, 0.25)
        if self.unfinalized and not self.server.closed:
            tag = self._first[4:8]  # long since answered, so we know the reply when it comes
            replies = bytearray()
            self.server.on_data = replies.extend
            self.server.write(self._first[:-1] + _FINALIZE)
            await self._relay.loop.until(lambda: tag in replies or self.server.closed, 0.25)

    def _greet(self, data: bytes) -> None:
        self._greeting = True
        self.server.write(data)

    def _rank_closed(self) -> None:
        """Open MPI 4.1's mpirun can deadlock at exit if it could not answer a greeting."""
        if not self.unfinalized and not self._greeting:
            self.server.close()

    def _from_server(self, data: bytes) -> None:
        if not self._greeted:  # the handshake is one message each way, and then framing begins
            self._greeting, self._greeted = False, True
            self.rank.on_data = self._from_rank
            if self.rank.closed:
                self.server.close()
        self.unanswered = self.at_barrier = False
        self.rank.write(data)
        self._relay.on_talk()

    def _from_rank(self, data: bytes) -> None:
        self._pending += data
        while len(self._pending) >= _HEADER:
            end = _HEADER + struct.unpack_from("!I", self._pending, 8)[0]
            if not self._first and end > _HEADER + len(_INT32_ONE) + 1:
                self._step_aside()
            elif len(self._pending) < end:
                return
            elif not self._first and self._pending[_HEADER:end] not in _OPENINGS:
                self._step_aside()
            else:
                message, self._pending = self._pending[:end], self._pending[end:]
                self._first = self._first or message
                self._pass_on(message)

    def _step_aside(self) -> None:
        self.rank.on_data = self.server.write
        self.server.write(self._pending)
        self._pending = b""

    def _pass_on(self, message: bytes) -> None:
        count = self._first[_HEADER:-1]
        body = message[_HEADER + len(count) :]
        if body[:1] == _ABORT:
            self._relay.on_abort(_status(body[1 + len(count) :], count))
        else:
            self.unfinalized = self.unanswered = body[:1] != _FINALIZE
            self._relay.finalized = not self.unfinalized
            self.at_barrier = body[:1] == _FENCE
            self.server.write(message)
            self._relay.on_talk()


def _status(packed: bytes, count: bytes) -> int:
    if count == _INT32_ONE:
        return int.from_bytes(packed[:4], "big", signed=True)
    value = 0
    for number, byte in enumerate(packed[:5]):
        value |= (byte & 0x7F) << 7 * number
        if byte < 0x80:
            break
    return ~(value >> 1) if value & 1 else value >> 1  # the sign is the lowest bit
