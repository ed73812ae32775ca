"""Finding a job in the state folder, and talking to it if it still runs."""

import json
import math
import os
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import click

from rankguard_launcher.model import protocol, text
from rankguard_launcher.model.settings import OFF
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sinks import store
from rankguard_launcher.sinks.timeline import epoch_of
from rankguard_launcher.sites import tickets
from rankguard_launcher.system.link import json_line

Record = dict[str, Any]
OVER = ("FINISHED", "FAILED", "KILLED", "GONE")
_OTHER_IDS = ("slurm_job", "scheduler_job")
_DIAL_TIMEOUT, _ANSWER_TIMEOUT = 2.0, 3.0
_READERS, _FIRST_BATCH = 64, 16


class Gone(Refusal):
    """Nothing listens where the job did, so it was killed before it could finish its record."""


def _records(state_dir: str, only: str | None, latest: float) -> Iterator[tuple[str, Record | str]]:
    """Newest first: each id, with its record or why that cannot be read. `only`, if it is an id.

    A file server may be slow, so records are read many at a time. Once the `latest` are read,
    only those with a ticket follow, since only their jobs can be running.
    """
    try:
        names = store.names(state_dir)
    except OSError as error:
        raise Refusal(f"cannot read {state_dir}: {error.strerror}", 1) from None
    ids, with_ticket = store.ids_among(names), set(store.ids_among(names, store.TICKET))
    unread, size = [only] if only and only in ids else ids[::-1], _FIRST_BATCH
    with ThreadPoolExecutor(_READERS) as pool:
        while unread:
            batch, unread, size = unread[:size], unread[size:], size * 4
            records = pool.map(partial(_read, state_dir, only), batch)
            for job_id, record in zip(batch, records, strict=True):
                latest -= isinstance(record, dict)
                if record:
                    yield job_id, record
            if latest <= 0:
                unread = [job_id for job_id in unread if job_id in with_ticket]


def _read(state_dir: str, wanted: str | None, job_id: str) -> Record | str | None:
    path = store.path(state_dir, job_id, store.RECORD)
    try:
        return store.load(path) | {"id": job_id}
    except FileNotFoundError:  # pruned just now
        return None
    except (OSError, ValueError) as error:
        if isinstance(error, store.NotARecord) and job_id != wanted and not store.is_id(job_id):
            return None  # a file of the user's own
        return f"cannot read {path}: {getattr(error, 'strerror', None) or error}"


def matching(
    state_dir: str, wanted: str | None, latest: float = math.inf
) -> Iterator[tuple[str, Record | str]]:
    """Jobs with our id or Slurm's. A record that cannot be read might be either.

    With no id: at least the `latest` jobs, and all that run.
    """
    found = _records(state_dir, wanted, math.inf if wanted else latest)
    if wanted and "_" in wanted:
        # Jobs that an array's task submits inherit its name, but their ids come after its own.
        found = iter(everything := list(found))
        ids = [
            record.get("slurm_job") or ""
            for _, record in everything
            if not isinstance(record, str) and record.get("slurm_array_task") == wanted
        ]
        wanted = min(ids, key=lambda number: (len(number), number), default="") or wanted
    for job_id, record in found:
        if isinstance(record, str) or wanted in (None, job_id, *map(record.get, _OTHER_IDS)):
            yield job_id, record


def find(state_dir: str, wanted: str | None, live: bool = False) -> Record:
    """The latest job, or the latest with this id or Slurm id. `live` prefers one that runs."""
    found, problems = None, []
    for job_id, record in matching(state_dir, wanted, latest=1):
        if isinstance(record, str):
            # To pass over the latest job that runs would be to stop another.
            runs = os.path.exists(store.path(state_dir, job_id, store.TICKET))
            if wanted == job_id or (live and runs and not wanted):
                raise Refusal(record, 1)
            problems.append(record)
        elif not live or record["status"] == "RUNNING":
            found = record
            break
        else:
            found = found or record
    if not found:
        raise not_found(state_dir, wanted, problems)
    if problems:
        click.echo(text.prefixed("\n".join(problems)), err=True, nl=False)
    return found


def not_found(state_dir: str, wanted: str | None, problems: list[str]) -> Refusal:
    what = f"job {wanted}" if wanted else "jobs"
    what = f"readable {what}" if problems else what
    return Refusal("\n".join([f"no {what} in {state_dir}", *problems]), 1)


def ask(state_dir: str, record: Record, message: protocol.Message | None) -> Any:
    """With no message, only check that the job is there."""
    job = f"job {record['id']}"
    if record["status"] != "RUNNING":
        raise Refusal(f"{job} has ended ({record['status']}); see rankguard report", 1)
    try:
        with tickets.dial(_ticket(state_dir, record), _DIAL_TIMEOUT) as sock:
            if message is None:
                return None
            is_slow = isinstance(message, protocol.Query) and message.native
            sock.settimeout(_ANSWER_TIMEOUT + is_slow * protocol.SURVEY_TIME[protocol.NATIVE])
            sock.sendall(json_line(protocol.encode(message)))
            answers = sock.makefile("rb")
            while True:
                match json.loads(answers.readline()):
                    case ["heartbeat", seconds]:  # a held world is not ready yet
                        sock.settimeout(seconds if seconds < OFF else None)
                    case answer:
                        return answer
    except ConnectionRefusedError:
        raise Gone(f"{job} is gone. {why_gone(record)}", 1) from None
    except PermissionError:
        host = record.get("host")
        raise Refusal(f"this host's firewall or policy forbids a connection to {host}", 1) from None
    except (OSError, ValueError):
        raise Refusal(f"{job} does not answer on {record.get('host')}", 1) from None


def _ticket(state_dir: str, record: Record) -> str:
    try:
        return tickets.fetch(store.path(state_dir, record["id"], store.TICKET))
    except PermissionError:
        raise Refusal(f"job {record['id']} belongs to another user", 1) from None


def why_gone(record: Record) -> str:
    """From another host, a firewall that rejects connections looks the same as a dead job."""
    killed = "killed before it could record its end"
    if record.get("host_may_change"):
        return (
            f"It no longer answers on {record.get('host')}, which was its first host. Another host "
            "may be taking over, so try again in a minute, here and on the job's other hosts. "
            f"If none of them has it, the job was {killed}, or a firewall is in the way."
        )
    if (host := record.get("host")) in (None, socket.gethostname()):
        return f"It was {killed}."
    return (
        f"{host} refuses connections to the job. Either the job was {killed}, or a firewall is "
        f"in the way. Before you start it again, ask your scheduler or look on {host}."
    )


def status_of(state_dir: str, record: Record) -> str:
    """The record's status, or GONE or UNREACHABLE in place of a RUNNING that is not borne out."""
    if record["status"] == "RUNNING":
        try:
            ask(state_dir, record, None)
        except Refusal as refusal:
            return "GONE" if isinstance(refusal, Gone) else "UNREACHABLE"
    return str(record["status"])


def age(record: Record) -> float:
    end = epoch_of(record["finished_at"]) if record.get("finished_at") else time.time()
    return end - epoch_of(record["started_at"])
