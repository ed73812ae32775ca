"""`track_mlflow`: the true final status for a run that this process started."""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
import time
import warnings
from types import FrameType
from typing import Any

WRITE_TIMEOUT = 10.0
_tracker: _Tracker | None = None
_lock = threading.Lock()


def track_mlflow() -> None:
    """End this process's MLflow run as FAILED if the process fails, and KILLED if it is stopped.

    Call it before or after `mlflow.start_run()`. A run that another process started is left alone.
    """
    global _tracker
    import mlflow

    with _lock:
        if _tracker is None or _tracker.pid != os.getpid():
            _tracker = _Tracker(mlflow)
        _tracker.arm()


def _process_start() -> float:
    with open("/proc/self/stat", "rb") as stat:
        ticks = int(stat.read().rpartition(b")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


class _Tracker:
    def __init__(self, mlflow: Any) -> None:
        self.pid = os.getpid()
        self._mlflow = mlflow
        self._started = _process_start()
        self._run: Any = mlflow.active_run()
        self._status: str | None = None
        self._armed = False
        self._earlier: Any = None
        # The start-up hook's copy, if it is loaded: there can be only one watch on SystemExit.
        exits: Any = sys.modules.get("_rankguard_exits")
        if exits is None:
            from rankguard._hook import _rankguard_exits as exits
        if not exits.is_watched():
            exits.watch()
            exits.go_before_threads(threading)
        exits.on_exit(self._on_exit)
        atexit.register(self._at_exit)

    def arm(self) -> None:
        if threading.current_thread() is not threading.main_thread():
            self._run = self._mlflow.active_run() or self._run  # it is this thread's alone
        elif not self._armed:
            self._armed = True
            self._earlier = signal.signal(signal.SIGTERM, self._on_term)

    def _on_exit(self, status: int, _: BaseException | None) -> None:
        if status:
            self._settle("KILLED" if status in (129, 130, 143) else "FAILED")

    def _on_term(self, signum: int, frame: FrameType | None) -> None:
        if os.getpid() == self.pid:
            self._settle("KILLED")
        progress = sys.modules.get("rankguard._process.progress")
        if callable(self._earlier):
            self._earlier(signum, frame)
        elif self._earlier != signal.SIG_IGN and not (progress and progress.survives_term()):
            signal.signal(signum, signal.SIG_DFL)
            os.kill(os.getpid(), signum)

    def _settle(self, status: str) -> None:
        """Write at once, since the exit handlers may never run."""
        if not self._status:
            self._status = status
            self._run = self._mlflow.active_run() or self._run
            if not self._write():
                self._run = None

    def _at_exit(self) -> None:
        progress = sys.modules.get("rankguard._process.progress")
        if os.getpid() != self.pid:
            return
        if not self._status and progress and progress.stopping():
            self._status = "KILLED"
            self._run = self._mlflow.active_run() or self._mlflow.last_active_run()
        # Again, because leaving `with start_run()` and MLflow's own exit handler write FINISHED.
        if self._status and self._is_ours():
            atexit.unregister(self._mlflow.tracking.fluent._safe_end_run)
            self._write()

    def _is_ours(self) -> bool:
        return bool(self._run and self._run.info.start_time >= self._started * 1000)

    def _write(self) -> bool:
        if not self._is_ours():
            return False
        done = threading.Event()

        def write() -> None:
            try:
                self._mlflow.MlflowClient().set_terminated(self._run.info.run_id, self._status)
            except Exception as error:
                warnings.warn(f"rankguard: cannot end the MLflow run: {error}", stacklevel=1)
            done.set()

        try:
            threading.Thread(target=write, daemon=True).start()
        except RuntimeError:  # Python 3.12 starts no thread in an exit handler
            write()
        if not done.wait(WRITE_TIMEOUT):  # MLflow's own exit handler would hang as well
            atexit.unregister(self._mlflow.tracking.fluent._safe_end_run)
        return done.is_set()
