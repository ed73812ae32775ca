"""The stop helper, and the leader's end of its protocol.

A stop is one ZeroMQ frame: a pickled None, then its HMAC-SHA256. The answer is a pickled
"shutdown-ack", signed the same way. TensorRT-LLM's leader speaks this too. Frames are compared with
the few that could be right, and never unpickled.
"""

from __future__ import annotations

import contextlib
import enum
import hmac
import os
import pickle
import sys
import time
from collections.abc import Iterator

import zmq

ADDRESS = "_RANKGUARD_STOP_ADDRESS"
KEY = "_RANKGUARD_STOP_KEY"
TIME_LIMIT = 4.5  # which leaves Python half a second to start and exit
_ACK = "shutdown-ack"
_ACK_WAIT, _REDIAL_PAUSE = 1.0, 0.05
_LONGEST_FRAME = 1 << 26


class _Reply(enum.Enum):
    ACK = enum.auto()
    HANGUP = enum.auto()
    NONE = enum.auto()


def _signed(value: str | None, key: bytes, protocol: int = pickle.DEFAULT_PROTOCOL) -> bytes:
    data = pickle.dumps(value, protocol)
    return data + hmac.digest(key, data, "sha256")


def _means(frame: bytes, value: str | None, key: bytes) -> bool:
    protocols = range(pickle.HIGHEST_PROTOCOL + 1)
    return any(hmac.compare_digest(frame, _signed(value, key, each)) for each in protocols)


def await_stop() -> None:
    key = bytes.fromhex(os.environ[KEY])
    # Not a PAIR socket, whose one place a stranger could take.
    with zmq.Context() as context, context.socket(zmq.ROUTER) as sock:
        sock.maxmsgsize, sock.rcvhwm, sock.linger = 1024, 8, 1000
        sock.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
        sock.bind(os.environ[ADDRESS])
        while True:
            sender, *frames = sock.recv_multipart()
            if _means(frames[0], None, key):
                sock.send_multipart([sender, _signed(_ACK, key)])
                return


def request_stop(address: str, key: bytes) -> None:
    """Return once our own server has acknowledged the stop, or has hung up after getting it."""
    deadline = time.monotonic() + TIME_LIMIT
    with zmq.Context() as context, context.socket(zmq.DEALER) as sock:
        # `immediate` makes the socket writable only while a server is really there.
        sock.immediate, sock.reconnect_ivl, sock.linger, sock.maxmsgsize = 1, 2, 0, _LONGEST_FRAME
        with _monitor(sock, zmq.EVENT_DISCONNECTED) as hangups:
            sock.connect(address)
            if not sock.poll(_milliseconds_to(deadline), zmq.POLLOUT):
                raise TimeoutError(f"no server is listening at {address}")
            while hangups.poll(0):
                hangups.recv_multipart()
            # A server that only hangs up is judged by whether it then exits.
            if _send_stop(sock, hangups, key, deadline) is _Reply.NONE:
                raise TimeoutError(f"the server at {address} did not acknowledge the stop")


def repeat_stop(address: str, key: bytes) -> None:
    """Return once TensorRT-LLM's server has acknowledged a stop, or has ceased to listen after one.

    Its PAIR socket drops a connection, and the stop with it, while the task's has the one place.
    It may also still be importing, for a minute or more. So only the shutdown deadline limits this.
    """
    from zmq.utils.monitor import recv_monitor_message  # slow: it imports asyncio

    watched = zmq.EVENT_CONNECTED | zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_DISCONNECTED
    sent = False
    while True:
        with zmq.Context() as context, context.socket(zmq.PAIR) as sock:
            sock.linger, sock.maxmsgsize = 0, _LONGEST_FRAME
            with _monitor(sock, watched) as events:
                sock.connect(address)
                if recv_monitor_message(events)["event"] == zmq.EVENT_CONNECTED:
                    sent = True
                    if _send_stop(sock, events, key, time.monotonic() + _ACK_WAIT) is _Reply.ACK:
                        return
                elif sent:
                    return
        time.sleep(_REDIAL_PAUSE)


@contextlib.contextmanager
def _monitor(sock: zmq.Socket[bytes], events: int) -> Iterator[zmq.Socket[bytes]]:
    with sock.get_monitor_socket(events) as monitor:
        try:
            yield monitor
        finally:
            sock.disable_monitor()  # an event with no reader blocks ZeroMQ's thread for ever


def _send_stop(
    sock: zmq.Socket[bytes], hangups: zmq.Socket[bytes], key: bytes, deadline: float
) -> _Reply:
    sock.send(_signed(None, key), zmq.DONTWAIT)
    poller = zmq.Poller()
    poller.register(sock, zmq.POLLIN)
    poller.register(hangups, zmq.POLLIN)
    while time.monotonic() < deadline:
        ready = dict(poller.poll(_milliseconds_to(deadline)))
        if sock in ready and _means(sock.recv(), _ACK, key):
            return _Reply.ACK
        if hangups in ready:
            return _Reply.HANGUP
    return _Reply.NONE


def _milliseconds_to(deadline: float) -> int:
    return max(0, int((deadline - time.monotonic()) * 1000))


def main() -> None:
    if sys.argv[1:] == ["trtllm"]:
        address = "TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR"
        key, stop = "TLLM_SPAWN_PROXY_PROCESS_IPC_HMAC_KEY", repeat_stop
    else:
        address, key, stop = ADDRESS, KEY, request_stop
    try:
        stop(os.environ[address], bytes.fromhex(os.environ[key]))
    except (TimeoutError, zmq.ZMQError) as error:
        sys.exit(f"rankguard: cannot stop the server: {error}")
    os._exit(0)
