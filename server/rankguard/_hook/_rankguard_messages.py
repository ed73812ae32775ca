"""Remembers the peer and the tag of this process's latest sends and receives in PyTorch.

Gloo records none of them, and a Work does not say whom it is for. Without this, all that we could
say of a pipeline's rank is that it waits for somebody.
"""

import _collections  # type: ignore[import-not-found]
import _weakref
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

latest = _collections.deque(maxlen=256)  # each with weak references to its Work and its group
count = 0  # of them all. NCCL's own count leaves them out


def install() -> None:
    if sys.modules["_rankguard_watch"].role == "task":
        return
    group_type = sys.modules["torch"]._C._distributed_c10d.ProcessGroup
    real_send, real_recv, real_any = group_type.send, group_type.recv, group_type.recv_anysource

    def note(work: "Any", group: "Any", call: str, peer: "Any", tag: "Any") -> "Any":
        global count
        count += 1
        try:  # noqa: SIM105
            latest.append((_weakref.ref(work), _weakref.ref(group), call, peer, tag))
        except TypeError:  # a batch of NCCL's has no Work for each
            pass
        return work

    # pybind11 goes by these names, and by `self`, to tell that a subclass has not overridden one.
    def send(self: "Any", *given: "Any", **named: "Any") -> "Any":
        return note(real_send(self, *given, **named), self, "send", *(*given, None, None, 0)[1:3])

    def recv(self: "Any", *given: "Any", **named: "Any") -> "Any":
        return note(real_recv(self, *given, **named), self, "recv", *(*given, None, None, 0)[1:3])

    def recv_anysource(self: "Any", *given: "Any", **named: "Any") -> "Any":
        return note(real_any(self, *given, **named), self, "recv", None, (*given, 0, 0)[1])

    group_type.send, group_type.recv, group_type.recv_anysource = send, recv, recv_anysource


def awaited(frame: "Any", c10d: "Any") -> "list[Any]":
    """Those that are unfinished; or of them, those that this frame has in its own variables."""
    works = [(work(), *rest) for work, *rest in list(latest)]
    works = [entry for entry in works if entry[0] is not None and not entry[0].is_completed()]
    at_hand = set(map(id, frame.f_locals.values())) if frame else set()
    found = []
    for _, group, call, peer, tag in [one for one in works if id(one[0]) in at_hand] or works:
        ranks = {inner: rank for rank, inner in c10d._world.pg_group_ranks.get(group(), {}).items()}
        found.append([call, ranks.get(peer), tag if type(tag) is int else 0])
    return found
