"""--on-restart and --on-exit. All that a hook learns of the job is in variables and the record."""

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Callable
from typing import Any

from rankguard._wire import memfd
from rankguard_launcher.model import text
from rankguard_launcher.model.protocol import Cause
from rankguard_launcher.model.settings import HOOK_VARIABLE
from rankguard_launcher.sinks import summary
from rankguard_launcher.sites import placement
from rankguard_launcher.system import short_command
from rankguard_launcher.system.patience import Call
from rankguard_launcher.system.runtime import Runtime
from rankguard_launcher.system.worker import Worker

_LINES_SHOWN, _CLAIM_WAIT = 100, 5.0
Job = dict[str, Any]  # as the hub tells every supervisor


class Hook:
    def __init__(self, name: str, job: Job, record: dict[str, Any], path: str, code: int) -> None:
        """`path` is empty if the record could not be saved."""
        self._flag, self._timeout = "--" + name.replace("_", "-"), job["hooks"]["hook_timeout"]
        self._argv = ["/bin/sh", "-c", job["hooks"][name]]
        self._claim = job["hooks"]["claim"]
        self._environ = _environ(job, record, path, code) | {HOOK_VARIABLE: self._flag[2:]}

    def start(self, runtime: Runtime, done: Callable[[], object]) -> Callable[[], object]:
        """Returns a way to kill it."""

        def answered(answer: short_command.Answer) -> None:
            if words := self._words(*answer):
                runtime.say(words)
            done()

        argv, environ = self._argv, self._environ
        return short_command.start(runtime, argv, environ, self._timeout, answered, _LINES_SHOWN)

    async def run_once(self, runtime: Runtime) -> None:
        """Unless another has: the hub, its guard and the deputy may each see the job end."""
        worker, claims, answers = Worker(runtime.loop), list[bool](), list[bool]()
        worker.do(lambda: claims.append(self._is_ours()))
        await worker.finish(_CLAIM_WAIT)
        if all(claims):
            self.start(runtime, lambda: answers.append(True))
            await runtime.loop.until(lambda: answers)

    def run_once_with_no_loop(self) -> str:
        """Returns what is to be said of it."""
        with contextlib.suppress(TimeoutError):
            if not Call(self._is_ours).result(_CLAIM_WAIT):
                return ""
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": 2}
        process = subprocess.Popen(self._argv, env=self._environ, start_new_session=True, **streams)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(self._timeout)
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        return self._words(process.returncode, "")

    def _is_ours(self) -> bool:
        """In doubt it is: to tell twice is better than not to tell."""
        try:
            os.close(os.open(self._claim or "", os.O_CREAT | os.O_EXCL, 0o600))
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def _words(self, status: int | None, output: str) -> str:
        lines = [f"{self._flag}: {text.printable(line)}" for line in output.splitlines()]
        if status is None:
            lines.append(f"{self._flag} was ended after {text.duration(self._timeout)}")
        elif status:
            lines.append(f"{self._flag} failed with {status if status > 0 else 128 - status}")
        return "\n".join(lines)


def _environ(job: Job, record: dict[str, Any], path: str, code: int) -> dict[str, str]:
    if not path:
        os.write(file := memfd.create("rankguard-record"), json.dumps(record).encode())
        path = f"/proc/{os.getpid()}/fd/{file}"
    words = f"job {job['id']} {'restarts' if record['status'] == 'RUNNING' else record['status']}"
    if cause := record.get("cause"):
        first = Cause(cause["kind"], code, cause["message"], cause["rank"], cause["host"])
        words += f" with exit code {code}: {summary.headline(first)}"
    environ = placement.without_world(os.environ)
    return environ | {
        "RANKGUARD_RECORD": path,
        "RANKGUARD_EXIT_CODE": str(code),
        "RANKGUARD_SUMMARY": words[:2000],
        "RANKGUARD_JOB_ID": job["id"],
        "RANKGUARD_ATTEMPT": str(job["attempt"]),
    }
