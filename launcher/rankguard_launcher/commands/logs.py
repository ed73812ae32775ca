"""`rankguard logs`: what --log-dir has kept, attempt by attempt and rank by rank."""

import glob
import os
import re
import sys
import time

import click

from rankguard_launcher.commands import jobs
from rankguard_launcher.model import text
from rankguard_launcher.model.text import Refusal

_CHUNK, _PAUSE, _CHECK_EVERY = 1 << 20, 0.2, 5
_NAME = r"attempt-([0-9]+)/rank-([0-9]+)\.(out|err)"


def logs(state_dir: str, record: jobs.Record, rank: int | None, follow: bool) -> None:
    job, folder, size = f"job {record['id']}", record.get("log_dir"), record.get("ranks")
    if not folder:
        raise Refusal(f"{job} has kept no logs: it was started without --log-dir", 1)
    if rank is not None and size and rank >= size:
        raise Refusal(f"{job} has no rank {rank}: its ranks are 0 to {size - 1}", 1)
    printer, rounds = _Printer(folder, rank), 0
    while follow and (rounds % _CHECK_EVERY or _runs(state_dir, record["id"])):
        printer.catch_up(is_last=False)
        time.sleep(_PAUSE)
        rounds += 1
    printer.catch_up(is_last=True)
    if not printer.offsets:
        raise Refusal(f"there are no logs of {job} in {folder}", 1)


def _runs(state_dir: str, job_id: str) -> bool:
    return jobs.status_of(state_dir, jobs.find(state_dir, job_id)) not in jobs.OVER


class _Printer:
    def __init__(self, folder: str, rank: int | None) -> None:
        self.offsets: dict[str, int] = {}
        self._folder, self._rank, self._attempt = folder, rank, 1

    def catch_up(self, is_last: bool) -> None:
        names = (re.fullmatch(_NAME, name) for name in glob.glob("*/*", root_dir=self._folder))
        files = sorted((int(m[1]), int(m[2]), m[3] == "err", m[0]) for m in names if m)
        for attempt, rank, _, name in files:
            if self._rank not in (None, rank):
                continue
            if attempt > self._attempt:
                self._attempt = attempt
                click.echo(text.prefixed(f"attempt {attempt}"), err=True, nl=False)
            try:
                self._print(name, rank, is_last or attempt < files[-1][0])
            except OSError as error:
                raise Refusal(f"cannot read {error.filename}: {error.strerror}", 1) from None

    def _print(self, name: str, rank: int, is_whole: bool) -> None:
        label = b"[%d] " % rank if self._rank is None else b""
        with open(os.path.join(self._folder, name), "rb") as file:
            offset = self.offsets.setdefault(name, 0)
            while data := os.pread(file.fileno(), _CHUNK, offset):
                # Labelled lines are whole, unless one is longer than a chunk.
                lines = data[: data.rfind(b"\n") + 1] if label else data
                if not (lines or is_whole or len(data) == _CHUNK):
                    break
                data = lines or data
                offset = self.offsets[name] = offset + len(data)
                if label:
                    data = label + data.removesuffix(b"\n").replace(b"\n", b"\n" + label) + b"\n"
                _write(data)


def _write(data: bytes) -> None:
    """A terminal gets text, and anything else the very bytes."""
    if sys.stdout.isatty():
        parts = re.split(r"([\r\n])", data.decode(errors="replace"))
        data = "".join(part if part in "\r\n" else text.printable(part) for part in parts).encode()
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()
