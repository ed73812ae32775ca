"""rankguard.supervise."""

import asyncio

import pytest

from rankguard import supervise

NAMES = ["probe", "watchdog", "helper", "main"]
ERRORS = {name: type(name, (Exception,), {}) for name in NAMES}


async def forever():
    await asyncio.Event().wait()


async def watch(failing):
    """The named parts fail together, once a producer has run out of data."""
    draining = asyncio.Event()

    async def producer():
        asyncio.get_running_loop().call_later(0.01, draining.set)

    async def part(name):
        await draining.wait()
        if name in failing:
            raise ERRORS[name]
        await forever()

    probe, watchdog, helper, main = map(part, NAMES)
    try:
        await asyncio.wait_for(supervise(main, [producer(), helper], [probe, watchdog]), 30)
    finally:
        assert asyncio.all_tasks() == {asyncio.current_task()}


@pytest.mark.parametrize("name", NAMES)
def test_each_part_is_watched_during_the_drain(name):
    with pytest.raises(ERRORS[name]):
        asyncio.run(watch([name]))


@pytest.mark.parametrize("first", range(3))
def test_failures_that_come_together_go_by_priority_and_are_kept(first):
    with pytest.raises(ERRORS[NAMES[first]]) as caught:
        asyncio.run(watch(NAMES[first:]))
    assert [type(other).__name__ for other in caught.value.others] == NAMES[first + 1 :]


def test_mains_result_is_returned():
    assert (
        asyncio.run(supervise(asyncio.sleep(0.01, "result"), [forever()], [forever()])) == "result"
    )


def test_a_watchdog_that_returns_is_an_error():
    with pytest.raises(RuntimeError, match="watchdog 1 returned"):
        asyncio.run(supervise(forever(), watchdogs=[forever(), asyncio.sleep(0)]))


def test_a_part_that_resists_cancellation_is_waited_for_only_so_long(monkeypatch):
    monkeypatch.setattr("rankguard._process.supervise.CANCEL_TIMEOUT", 0.05)

    async def stubborn():
        try:
            await forever()
        finally:
            await forever()

    async def messy():
        try:
            await forever()
        finally:
            raise OSError("in clean-up")

    async def main():
        raise KeyError

    with pytest.raises(KeyError) as caught:
        asyncio.run(supervise(main(), [stubborn(), messy()]))
    assert [type(other) for other in caught.value.others] == [TimeoutError, OSError]


def test_cancelling_it_cancels_every_part():
    async def cancel():
        parts = [asyncio.ensure_future(forever()) for _ in range(3)]
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(supervise(parts[0], parts[1:2], parts[2:]), 0.01)
        return [part.cancelled() for part in parts]

    assert asyncio.run(cancel()) == [True] * 3
