"""Who is at the other end of a Unix socket, by the kernel's word."""

import os
import socket
import struct


def credentials(sock: socket.socket) -> tuple[int, int]:
    """Its pid and uid."""
    pid, uid, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid, uid


def is_us(sock: socket.socket) -> bool:
    return credentials(sock)[1] == os.geteuid()
