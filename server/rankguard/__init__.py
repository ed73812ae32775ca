"""The part of rankguard that runs inside a job. See docs/api.md."""

from rankguard._errors import BatchError, BatchSkipped, WorldLost
from rankguard._job import rank, size, state

TYPE_CHECKING = False  # saves every process of a job the import of typing
if TYPE_CHECKING:
    from rankguard._client import World, connect
    from rankguard._mlflow import track_mlflow
    from rankguard._phases import phase
    from rankguard._progress import heartbeat, should_stop
    from rankguard._supervise import supervise
else:
    _HOMES = {
        "World": "_client",
        "connect": "_client",
        "track_mlflow": "_mlflow",
        "phase": "_phases",
        "heartbeat": "_progress",
        "should_stop": "_progress",
        "supervise": "_supervise",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'rankguard' has no attribute {name!r}")
        home = __import__(f"rankguard.{_HOMES[name]}", fromlist=[name])
        globals()[name] = getattr(home, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "BatchError",
    "BatchSkipped",
    "World",
    "WorldLost",
    "connect",
    "heartbeat",
    "phase",
    "rank",
    "should_stop",
    "size",
    "state",
    "supervise",
    "track_mlflow",
]
