"""--checkpoint-dir: a torn checkpoint would defeat every restart, so it is moved aside."""

import contextlib
import os
from functools import partial

from rankguard_launcher.drivers.hub.plugin import HubPlugin
from rankguard_launcher.features.checkpoints import formats
from rankguard_launcher.sinks import store
from rankguard_launcher.sinks.timeline import epoch_of, timestamp
from rankguard_launcher.sites import slurm
from rankguard_launcher.system import background

_FILE_WAIT = 60.0


class Checkpoints(HubPlugin):
    _answered: tuple[int, bool | None] = (0, None)  # the attempt, and what we said of it

    async def prepare(self) -> None:
        """A job that Slurm has requeued may have been killed in a save as well."""
        state_dir, fields = self.hub.settings.state_dir, self.hub.record.fields
        may_be_running = self.hub.settings.hub_may_move and not slurm.step_id()  # on other hosts
        if may_be_running or not (slurm.requeues() and state_dir):
            return
        with contextlib.suppress(OSError):
            search = partial(_earlier_starts, state_dir, fields["slurm_job"], fields["id"])
            if starts := await background.call(self.hub.loop, search, _FILE_WAIT):
                await self._tidy(min(starts), max(starts), "requeue")

    async def _tidy(
        self, job_began: float, attempt_began: float, occasion: str
    ) -> tuple[list[formats.Found], list[str]] | None:
        """Returns all that it found, and the new paths of those that it moved."""
        folder, name = self.hub.settings.checkpoint_dir or "", f"{self.hub.record.id}-{occasion}"
        try:
            move = partial(_move_aside, folder, job_began, attempt_began, name)
            found, moved = await background.call(self.hub.loop, move, _FILE_WAIT)
        except OSError as error:
            self.hub.runtime.say(
                f"cannot check the checkpoints in {folder}: {error.strerror or error}"
            )
            return None
        for checkpoint, new_path in moved:
            self.hub.runtime.say(f"moved {checkpoint.path} to {new_path}, since {checkpoint.flaw}")
        return found, [new_path for _, new_path in moved]

    async def check_saves(self) -> bool | None:
        record = self.hub.record
        number, attempt = len(record.fields["attempts"]), record.fields["attempts"][-1]
        if number == self._answered[0]:
            return self._answered[1]
        began, since = epoch_of(record.fields["started_at"]), epoch_of(attempt["started_at"])
        self._answered = number, None
        if not (tidied := await self._tidy(began, since, f"attempt-{number}")):
            return None
        found, moved = tidied
        known = [one for one in found if one.is_known]
        is_own = any(one.written_at >= began for one in known)
        if not is_own and any(one.written_at >= since for one in found):
            return None  # its checkpoints may be of another format
        saved_at = max((one.written_at for one in known if not one.flaw), default=0)
        record.note_saves(
            saved_at=timestamp(saved_at) if saved_at >= since else None,
            moved_aside=moved,
        )
        self._answered = number, saved_at >= since
        return saved_at >= since


def _earlier_starts(state_dir: str, slurm_job: str, own_id: str) -> list[float]:
    """Of this Slurm job's earlier runs, and of their attempts."""
    stamps = []
    for job_id in set(store.ids(state_dir)) - {own_id}:
        with contextlib.suppress(OSError, ValueError):
            record = store.load(store.path(state_dir, job_id, store.RECORD))
            if record.get("slurm_job") == slurm_job:
                stamps += [each["started_at"] for each in (record, *record["attempts"])]
    return list(map(epoch_of, stamps))


def _move_aside(
    folder: str, job_began: float, attempt_began: float, name: str
) -> tuple[list[formats.Found], list[tuple[formats.Found, str]]]:
    """Returns all that it found, and those that it moved with their new paths."""
    found = list(formats.search(folder, attempt_began))
    moved = []
    for checkpoint in found:
        if checkpoint.flaw and checkpoint.begun_at >= job_began:
            # Hidden, and with another ending, so that no search for checkpoints finds it.
            inner = os.path.relpath(checkpoint.path, folder)
            new_path = os.path.join(folder, formats.ASIDE, name, inner + ".incomplete")
            os.makedirs(os.path.dirname(new_path), exist_ok=True)
            os.rename(checkpoint.path, new_path)
            moved.append((checkpoint, new_path))
    return found, moved
