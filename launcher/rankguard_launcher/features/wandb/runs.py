"""Which W&B runs get the job's ending, and how. This is the process that __init__.py starts.

The start-up hook has noted each run that a program began or ended. W&B takes a run's state from its
exit code, so an online run is resumed and finished again, and an offline one's file is amended.
"""

import contextlib
import fcntl
import json
import os
import shutil
import signal
import sys
import tempfile
from typing import Any, NamedTuple, NoReturn

from rankguard_launcher.system import procfs

_ANSWER_TIMEOUT = 10
_WAY_OUT = 2.0  # a run that ended this shortly before the shutdown was ended by leaving
_CRASHED, _KILLED = 254, 255  # exit codes that W&B takes for those states
_DONE = "done"
# These would rename a resumed run, or put it in another's place.
_OF_A_NEW_RUN = (
    *("NAME", "NOTES", "TAGS", "RUN_GROUP", "JOB_TYPE", "CONFIG_PATHS", "SWEEP_ID"),
    *("SWEEP_PARAM_PATH", "LAUNCH", "RESUME_FROM", "FORK_FROM"),
)
# Or the run would show this process's command, output and use of the machine.
_UNSEEN = {
    **dict.fromkeys(("silent", "disable_git", "x_disable_meta", "x_disable_stats"), True),
    **dict.fromkeys(("save_code", "x_save_requirements", "sync_tensorboard"), False),
    "console": "off",
    "reinit": "create_new",
}
Run = dict[str, Any]  # the hook's latest note of it


class Ending(NamedTuple):
    job: str
    notes: str
    attempt: int
    shutdown_at: float
    endings: dict[str, dict[str, Any]]  # by attempt

    def of(self, attempt: int) -> dict[str, Any]:
        return self.endings.get(str(attempt), {"status": "FAILED", "exit_code": 1})

    def exit_code(self, attempt: int) -> int:
        status, code = self.of(attempt)["status"], self.of(attempt)["exit_code"]
        failed = 1 if code in (0, _CRASHED, _KILLED) else code
        return {"FINISHED": 0, "KILLED": _KILLED}.get(status, failed)

    def summary(self, attempt: int) -> dict[str, Any]:
        facts = {"job": self.job, "attempt": attempt, **self.of(attempt)}
        return {f"rankguard/{name}": value for name, value in facts.items() if value is not None}


def main() -> None:
    ending, problems = Ending(**json.loads(sys.argv[1])), list[str]()
    scratch = tempfile.mkdtemp(prefix="rankguard-")
    os.environ["TMPDIR"] = tempfile.tempdir = scratch  # where W&B's service puts its socket
    os.environ.pop("WANDB_SERVICE", None)

    def leave(*more: str) -> NoReturn:
        """At once: W&B's own way out waits for its tracker, however long that takes."""
        for process in procfs.with_descendants(procfs.own_children()):
            process.send(signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while os.wait():
                pass
        shutil.rmtree(scratch, ignore_errors=True)
        os.write(1, " ".join("".join([*problems, *more][:1]).split()).encode(errors="replace"))
        os._exit(1 if problems or more else 0)

    signal.signal(signal.SIGALRM, lambda *_: leave(f"no answer within {_ANSWER_TIMEOUT} s"))
    try:
        with open(ending.notes, "a+") as notes:
            with contextlib.suppress(OSError):  # both the guard and the deputy may come here
                fcntl.flock(notes, fcntl.LOCK_EX)
            notes.seek(0)
            lines = notes.read().splitlines()
            if _DONE not in lines:
                _end_all(_runs(lines), ending, scratch, problems)
                notes.write(f"\n{_DONE}\n")
    except Exception as error:
        leave(f"{type(error).__name__}: {error}")
    leave()


def _runs(lines: list[str]) -> list[Run]:
    runs = {}
    for line in lines:
        with contextlib.suppress(ValueError):  # its writer was killed
            run = json.loads(line)
            where = run["file"] if run["mode"] == "offline" else run["url"]
            runs[where, run["entity"], run["project"], run["id"]] = run
    return list(runs.values())


def _end_all(runs: list[Run], ending: Ending, scratch: str, problems: list[str]) -> None:
    if not runs:
        name = os.environ.get("WANDB_RUN_ID") or ending.job
        _write(ending, ending.attempt, {}, id=name, resume="allow")
        return
    for name in _OF_A_NEW_RUN:
        os.environ.pop(f"WANDB_{name}", None)
    os.chdir(scratch)  # away from the program's config-defaults.yaml
    latest: dict[tuple[int, int], float] = {}
    for run in runs:
        place = run["attempt"], run["rank"]
        latest[place] = max(latest.get(place, 0), run["began_at"])
    # Files first, since a tracker that does not answer is the end of this process.
    for run in sorted(runs, key=lambda run: (run["mode"] != "offline", run["rank"])):
        if _needs_ending(run, ending, latest[run["attempt"], run["rank"]]):
            try:
                _end(run, ending, scratch)
            except Exception as error:
                problems.append(f"{run['id']}: {type(error).__name__}: {error}")


def _needs_ending(run: Run, ending: Ending, latest_of_rank: float) -> bool:
    if run["mode"] == "disabled":
        return False
    if not (ended_at := run["ended_at"]):
        return True
    # After a success it is true as it stands. To open it again could only do harm.
    if ending.of(run["attempt"])["status"] == "FINISHED" or latest_of_rank >= ended_at:
        return False
    on_way_out = run["attempt"] == ending.attempt and ended_at > ending.shutdown_at - _WAY_OUT
    return bool(run["left_open"] or on_way_out)


def _end(run: Run, ending: Ending, scratch: str) -> None:
    attempt = run["attempt"]
    if run["mode"] == "offline":
        from rankguard_launcher.features.wandb import offline

        offline.end(run, ending.summary(attempt), ending.exit_code(attempt))
    else:
        which = {name: run[name] for name in ("entity", "project", "id")}
        where = {"base_url": run["url"], "mode": "online", "root_dir": scratch}
        _write(ending, attempt, where | {"program": run["program"]}, resume="must", **which)


def _write(ending: Ending, attempt: int, settings: dict[str, Any], **which: Any) -> None:
    import wandb

    signal.alarm(_ANSWER_TIMEOUT)
    try:
        run = wandb.init(settings=wandb.Settings(**_UNSEEN, **settings), **which)
        signal.alarm(_ANSWER_TIMEOUT)
        run.summary.update(ending.summary(attempt))
        run.finish(ending.exit_code(attempt))
    finally:
        signal.alarm(0)
