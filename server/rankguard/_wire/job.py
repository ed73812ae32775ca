"""Where this process stands in its job."""

import os

# "<supervisor's socket> <token> <role> <rank> <size>", set by the supervisor for its children.
VARIABLE = "_RANKGUARD_JOB"

_fields = os.environ.get(VARIABLE, "").split()
supervised = bool(_fields)
address, token, role, _rank, _size = _fields or ("", "", "", "0", "1")


def rank() -> int:
    """This rank's number. It is 0 in the task, which runs beside rank 0, and outside a job."""
    return int(_rank)


def size() -> int:
    """The number of ranks in the job; 1 outside a job."""
    return int(_size)


class _State(dict):  # type: ignore[type-arg]
    def __reduce__(self) -> "str | tuple[object, ...]":
        # After `from rankguard import state`, a function that the task sends refers to this
        # object, and must find the rank's own. As a rank's result it stands for its contents.
        return (dict, (dict(self),)) if role == "server" else "state"


TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

state: "dict[Any, Any]" = _State()
