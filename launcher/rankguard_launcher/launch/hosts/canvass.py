"""Drives rules/election.py: round after round, it asks the other hosts how they stand."""

import contextlib
import json
from functools import partial
from typing import Any

from rankguard._wire import net
from rankguard_launcher.model import protocol as p
from rankguard_launcher.rules.election import (
    AT_ONCE,
    CALL_WAIT,
    PAUSE,
    Election,
    GiveUp,
    Join,
    Lead,
)
from rankguard_launcher.system import background
from rankguard_launcher.system.link import json_line
from rankguard_launcher.system.runtime import Runtime


async def run(runtime: Runtime, election: Election, secret: bytes) -> Join | Lead | GiveUp:
    async def ask(voter: str) -> None:
        call = partial(_call, election.state.addresses[voter], secret, election.standing)
        with contextlib.suppress(OSError, ValueError):
            try:
                answer = await background.call(loop, call, 2 * CALL_WAIT)
                election.hear(loop.now, p.Standing(*answer[1:]))
            except ConnectionRefusedError:
                election.note_refusal(voter)
        asked.remove(voter)

    loop, asked = runtime.loop, set[str]()
    while True:
        election.is_leaving |= bool(runtime.ending())
        others = election.others
        for first in range(0, len(others), AT_ONCE):
            for voter in set(others[first : first + AT_ONCE]) - asked:
                asked.add(voter)
                loop.start(ask(voter))
            await loop.until(lambda: not asked or election.knows_hub)
            if election.has_heard_enough(loop.now):
                break
        if runtime.ending() and not election.is_leaving:
            continue  # the others must first hear that we are leaving
        if outcome := election.outcome(loop.now):
            return outcome
        await loop.until(runtime.ending, PAUSE)


def _call(address: Any, secret: bytes, question: p.Standing) -> Any:
    with net.dial(address, secret, CALL_WAIT) as sock, sock.makefile("rb") as answer:
        sock.settimeout(CALL_WAIT)
        sock.sendall(json_line(p.encode(question)))
        return json.loads(answer.readline())
