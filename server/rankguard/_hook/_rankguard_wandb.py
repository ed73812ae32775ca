"""Under --wandb, notes when each run begins and ends, so that features/wandb/ can end it truly.

The runs themselves are made as they would be without us.

Like its neighbours, this keeps to the syntax of 3.6 and imports nothing of rankguard.
"""

import atexit
import contextlib
import functools
import os
import sys
import time

import _rankguard_notes  # type: ignore[import-not-found]

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_NOTES = "_RANKGUARD_WANDB"
_open: "dict[Any, dict[str, Any]]" = {}


def install() -> None:
    if _NOTES not in os.environ:
        return
    wandb: Any = sys.modules["wandb"]
    run_class = wandb.sdk.wandb_run.Run
    original_init, original_finish = wandb.init, run_class._finish  # which `with` calls too

    @functools.wraps(original_init)
    def init(*args: "Any", **kwargs: "Any") -> "Any":
        run = original_init(*args, **kwargs)
        with contextlib.suppress(Exception):
            if run not in _open:
                _open[run] = _describe(run)
                _note(_open[run])
        return run

    @functools.wraps(original_finish)
    def _finish(run: "Any", *args: "Any", **kwargs: "Any") -> "Any":
        result = original_finish(run, *args, **kwargs)
        with contextlib.suppress(Exception):
            _note(_open.pop(run), ended_at=time.time())
        return result

    wandb.init, run_class._finish = init, _finish
    atexit.register(_note_open_runs)  # runs after W&B's, which has ended them by then


def _describe(run: "Any") -> "dict[str, Any]":
    settings = run.settings
    return {
        "id": run.id,
        "entity": settings.entity,
        "project": settings.project,
        "name": settings.run_name,
        "program": settings.program,
        "mode": "offline" if settings._offline else settings.mode,
        "url": settings.base_url,
        "file": os.path.abspath(settings.sync_file),
        "attempt": int(os.environ["RANKGUARD_ATTEMPT"]),
        "rank": int(os.environ["_RANKGUARD_JOB"].split()[3]),
        "pid": os.getpid(),
        "began_at": time.time(),
        "ended_at": None,
        "left_open": False,
    }


def _note(run: "dict[str, Any]", **news: "Any") -> None:
    _rankguard_notes.add(os.environ[_NOTES], {**run, **news})


def _note_open_runs() -> None:
    with contextlib.suppress(Exception):
        for run in _open.values():
            if run["pid"] == os.getpid():
                _note(run, ended_at=time.time(), left_open=True)
