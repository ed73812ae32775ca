"""What libraries say when the fault is a peer's. These are hints, which only order the blame."""

import re
import signal

_OF_A_PEER = (
    r"(?i)connection (was )?(reset|closed|aborted) by|ConnectionResetError|Broken ?Pipe|"
    r"remote process exited|ncclRemoteError|DistNetworkError|process_vm_(read|write)v|"
    r"peer (has )?died"
)
OVERDUE = "a collective had outlasted its timeout"  # our own words, from its flight recorder
_TIMEOUT = (
    r"Timed out waiting \d+ms for|Application timeout caused pair closure|"  # Gloo
    r"failed to pass monitoredBarrier|RuntimeError: Operation timed out!|"
    rf"{OVERDUE}|Watchdog caught collective operation timeout|"  # NCCL, up to PyTorch 2.14
    r"Operation timed out after \d+ ?ms\b|(NCCL|collective) operation timed out|"  # and later
    r"watchdog detected operation timeout|"
    r"Dist\w+Error: .*([Tt]imed out|[Tt]imeout)|"  # stores
    r"RuntimeError: (Socket Timeout|Wait timeout)"
)


def is_caused_by_peer(code: int, detail: str) -> bool:
    """Whether a failure reads like the result of a peer's."""
    if code in (0, 128 + signal.SIGKILL):
        return False
    return code == 128 + signal.SIGPIPE or bool(re.search(_OF_A_PEER, detail[-2000:]))


def is_timeout(detail: str) -> bool:
    """Whether it reads as if PyTorch had given up waiting for a peer."""
    return bool(re.search(_TIMEOUT, detail))


def is_of_a_process_group(detail: str) -> bool:
    """Whether a timeout or a closed connection was PyTorch's, and not some other library's."""
    return is_timeout(detail) or bool(re.search(r"(?i)gloo|nccl|torch[/.]distributed", detail))
