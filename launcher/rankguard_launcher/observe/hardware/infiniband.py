"""The host's InfiniBand and RoCE ports, as sysfs shows them. Many hosts have a port that is always
down, so only a change counts. A read may wait for the adapter's firmware.
"""

import glob
from collections.abc import Iterator
from typing import NamedTuple

from rankguard_launcher.model import hardware
from rankguard_launcher.model.protocol import HardwareEvent

_PORTS = "/sys/class/infiniband/*/ports/*"


class Port(NamedTuple):
    state: str  # such as ACTIVE
    physical_state: str  # such as LinkUp
    times_down: int

    @property
    def is_up(self) -> bool:
        return self.state == "ACTIVE"


def read() -> dict[str, Port]:
    ports = {}
    for folder in sorted(glob.glob(_PORTS)):
        adapter, _, number = folder.split("/")[-3:]
        state, physical = (_last_word(f"{folder}/{name}") for name in ("state", "phys_state"))
        downs = _last_word(f"{folder}/counters/link_downed")
        port = Port(state, physical, int(downs) if downs.isdecimal() else 0)
        ports[f"InfiniBand port {adapter}/{number}"] = port
    return ports


def changes(before: dict[str, Port], now: dict[str, Port]) -> Iterator[HardwareEvent]:
    for name, was in before.items():
        port = now.get(name)
        if not was.is_up:
            continue
        if not (port and port.state):
            yield HardwareEvent(name, "disappeared", hardware.FAULT)
        elif not port.is_up:
            what = f"went down (its state is {port.state}, and its link's {port.physical_state})"
            yield HardwareEvent(name, what, hardware.FAULT)
        elif port.times_down > was.times_down:
            yield HardwareEvent(name, "went down and came back", hardware.FAULT)


def _last_word(path: str) -> str:
    """Of such as `4: ACTIVE`."""
    try:
        with open(path) as file:
            return file.read().rpartition(":")[2].strip()
    except OSError:
        return ""
