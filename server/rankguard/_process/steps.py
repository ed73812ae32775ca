"""What the frameworks' callbacks share. Outside a job they do nothing, as ranks cannot agree."""

from rankguard._process import progress
from rankguard._wire import job

_offset = 0  # a process may train several times, and ranks can agree only on a step that rises
_latest = 0


def prepare() -> None:
    """Survive TERM and notices from now on, as the data loaders that are yet to start will."""
    if job.supervised:
        progress.arm()


def beat() -> None:
    if job.supervised:
        progress.heartbeat()


def begin(step: int) -> None:
    global _offset
    _offset = max(0, _latest - step)


def should_stop(step: int) -> bool:
    global _latest
    _latest = step + _offset
    return job.supervised and progress.should_stop(_latest)
