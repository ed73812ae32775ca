"""The stop helper, and the leader's end of its protocol.

A stop is one ZeroMQ frame: a pickled None, then its HMAC-SHA256. The answer is a pickled
"shutdown-ack", signed the same way. TensorRT-LLM's leader speaks this too. Frames are compared with
the few that could be right, and never unpickled.
"""

from __future__ import annotations

import hmac
import math
import os
import pickle
import sys
import time

import zmq

ADDRESS = "_RANKGUARD_STOP_ADDRESS"
KEY = "_RANKGUARD_STOP_KEY"
TIME_LIMIT = 4.5  # which leaves Python half a second to start and exit
_ACK = "shutdown-ack"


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


def request_stop(address: str, key: bytes, kind: int, time_limit: float) -> None:
    """Return once the server has acknowledged the stop, or has hung up after getting it."""
    deadline = time.monotonic() + time_limit

    def milliseconds_left() -> int | None:
        left = deadline - time.monotonic()
        return None if left == math.inf else max(0, int(left * 1000))

    with zmq.Context() as context, context.socket(kind) as sock:
        # `immediate` makes the socket writable only while a server is really there.
        sock.immediate, sock.reconnect_ivl, sock.linger, sock.maxmsgsize = 1, 2, 0, 1 << 26
        with sock.get_monitor_socket(zmq.EVENT_DISCONNECTED) as hangups:
            sock.connect(address)
            if not sock.poll(milliseconds_left(), zmq.POLLOUT):
                raise TimeoutError(f"no server is listening at {address}")
            while hangups.poll(0):
                hangups.recv_multipart()
            sock.send(_signed(None, key), zmq.DONTWAIT)
            poller = zmq.Poller()
            poller.register(sock, zmq.POLLIN)
            poller.register(hangups, zmq.POLLIN)
            while time.monotonic() < deadline:
                ready = dict(poller.poll(milliseconds_left()))
                # A server that only hangs up is judged by whether it then exits.
                if hangups in ready or (sock in ready and _means(sock.recv(), _ACK, key)):
                    return
            raise TimeoutError(f"the server at {address} did not acknowledge the stop")


def main() -> None:
    if sys.argv[1:] == ["trtllm"]:
        # That server may still be importing, for a minute or more. The shutdown deadline is ours.
        address = "TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR"
        key, kind, time_limit = "TLLM_SPAWN_PROXY_PROCESS_IPC_HMAC_KEY", zmq.PAIR, math.inf
    else:
        address, key, kind, time_limit = ADDRESS, KEY, zmq.DEALER, TIME_LIMIT
    try:
        request_stop(os.environ[address], bytes.fromhex(os.environ[key]), kind, time_limit)
    except (TimeoutError, zmq.ZMQError) as error:
        sys.exit(f"rankguard: cannot stop the server: {error}")
    os._exit(0)
