"""The part of rankguard that runs inside a job. See docs/api.md."""

from rankguard._errors import BatchError, BatchSkipped, WorldLost
from rankguard._wire.job import rank, size, state

TYPE_CHECKING = False  # saves every process of a job the import of typing
if TYPE_CHECKING:
    from rankguard._client.world import World, connect, start
    from rankguard._process.mlflow import track_mlflow
    from rankguard._process.phases import phase
    from rankguard._process.progress import heartbeat, should_stop
    from rankguard._process.supervise import supervise
else:
    _HOMES = {
        "World": "_client.world",
        "connect": "_client.world",
        "start": "_client.world",
        "track_mlflow": "_process.mlflow",
        "phase": "_process.phases",
        "heartbeat": "_process.progress",
        "should_stop": "_process.progress",
        "supervise": "_process.supervise",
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
    "start",
    "state",
    "supervise",
    "track_mlflow",
]
