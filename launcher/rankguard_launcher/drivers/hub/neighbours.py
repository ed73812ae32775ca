"""Before a requeue: the allocation's other rankguard jobs, whose saving it would cut short."""

import contextlib
from collections.abc import Callable

from rankguard_launcher.model import text
from rankguard_launcher.sinks import store
from rankguard_launcher.sites import tickets
from rankguard_launcher.system.background import Background
from rankguard_launcher.system.runtime import Runtime

_LOOK_WAIT, _DIAL_TIMEOUT, _INTERVAL = 10.0, 2.0, 1.0


async def await_end(
    runtime: Runtime,
    state_dir: str,
    scheduler_job: str,
    timeout: float,
    must_go: Callable[[], bool],
) -> bool:
    """Whether there were any. Each withdraws its ticket first, so two never wait for each other."""
    loop, background = runtime.loop, Background(runtime.loop)

    async def look() -> list[str]:
        found: list[str] = []
        background.do(lambda: found.extend(_running(state_dir, scheduler_job)))
        await background.finish(_LOOK_WAIT)
        return found

    if not (others := await look()):
        return False
    runtime.say(f"before requeueing, waiting up to {text.duration(timeout)} for job {others[0]}")
    deadline = loop.now + timeout
    while others and loop.now < deadline and not await loop.until(must_go, _INTERVAL):
        others = await look()
    return True


def _running(state_dir: str, scheduler_job: str) -> list[str]:
    running = []
    with contextlib.suppress(OSError):
        for job_id in store.ids(state_dir, store.TICKET):
            with contextlib.suppress(OSError, ValueError):
                record = store.load(store.path(state_dir, job_id, store.RECORD))
                if scheduler_job in (record.get("scheduler_job"), record.get("slurm_job")):
                    # One that was killed outright before an earlier requeue has left its ticket.
                    ticket = tickets.fetch(store.path(state_dir, job_id, store.TICKET))
                    tickets.dial(ticket, _DIAL_TIMEOUT).close()
                    running.append(job_id)
    return running
