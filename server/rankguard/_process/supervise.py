"""The launcher's rule for asyncio programs: everything is watched until the main work ends."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

CANCEL_TIMEOUT = 5.0


async def supervise(
    main: Awaitable[T],
    helpers: Iterable[Awaitable[Any]] = (),
    watchdogs: Iterable[Awaitable[Any]] = (),
) -> T:
    """Run all of them until `main` ends, and return its result.

    A helper may finish; a watchdog may not. The first failure is raised. Among failures that come
    together, the watchdogs' come first, in the order given, then the helpers', then main's. The
    rest are cancelled and awaited for five seconds; their exceptions are in the raised one's
    `others`.
    """
    work = asyncio.ensure_future(main)
    guards = [asyncio.ensure_future(watchdog) for watchdog in watchdogs]
    tasks = [*guards, *map(asyncio.ensure_future, helpers), work]
    failures: list[BaseException] = []
    try:
        while not failures and not work.done():
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in [task for task in tasks if task.done()]:
                tasks.remove(task)
                if task.cancelled():
                    failures.append(RuntimeError(f"{task!r} was cancelled under supervise()"))
                elif error := task.exception():
                    failures.append(error)
                elif task in guards and not work.done():
                    number = guards.index(task)
                    failures.append(RuntimeError(f"watchdog {number} returned while main ran"))
    except asyncio.CancelledError as cancellation:
        failures.append(cancellation)
    failures += await _cancel(tasks, report_stuck=bool(failures))
    if not failures:
        return work.result()
    first, *others = failures
    vars(first).setdefault("others", []).extend(others)
    for other in others:
        vars(first).setdefault("__notes__", []).append(f"supervise() also saw: {other!r}")
    raise first


async def _cancel(
    tasks: Sequence["asyncio.Future[Any]"], report_stuck: bool
) -> list[BaseException]:
    for task in tasks:
        task.cancel()
    if tasks:
        await asyncio.wait(tasks, timeout=CANCEL_TIMEOUT)
    errors: list[BaseException] = []
    for task in tasks:
        if task.done():
            if not task.cancelled() and (error := task.exception()):
                errors.append(error)
            continue
        message = f"{task!r} still ran {CANCEL_TIMEOUT:g} s after it was cancelled"
        if report_stuck:
            errors.append(TimeoutError(message))
        else:  # main's result is not thrown away for this
            task.get_loop().call_exception_handler({"message": message})
    return errors
