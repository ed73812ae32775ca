"""Running the cases in turn, and keeping to the overall deadline.

The cases run in a thread that can be abandoned, since a call into a hung driver never returns.
"""

import copy
import signal
import sys
import threading
import time
import traceback

from gpu import machine, processes
from gpu.cases import CASES
from gpu.jobs import Case
from gpu.results import CannotGoOn, Result

_CLEAN_UP = 10  # seconds of the time limit that are kept for ending what still runs


class Runner:
    def __init__(self, names, folder, on_gpu, case_timeout):
        self._folder, self._on_gpu, self._case_timeout = folder, on_gpu, case_timeout
        self._results = [Result(name) for name in names]
        self._machine = self._refusal = None
        self._stopping = threading.Event()

    def run(self, deadline):
        """Returns the machine and the results, with nothing left running that KILL can end."""
        signals = []
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(signum) != signal.SIG_IGN:
                signal.signal(signum, lambda number, _: signals.append(number))
        processes.adopt_orphans()
        worker = threading.Thread(target=self._work, daemon=True)
        worker.start()
        while worker.is_alive() and not signals and time.monotonic() < deadline - _CLEAN_UP:
            worker.join(0.1)
        why = "the check was interrupted" if signals else "the check's time ran out"
        self._stopping.set()
        results, refusal = copy.deepcopy(self._results), self._refusal  # before our KILL shows
        processes.start_no_more()
        if left := processes.kill_all(_CLEAN_UP / 2):
            print(f"gpu-check: KILL did not end {processes.names(left)}", file=sys.stderr)
        if not self._machine:
            raise machine.Refusal(refusal or f"{why} before the first case.")
        for result in results:
            if not result.is_finished:
                result.failures.append(f"{why} before this case finished")
        return self._machine, results

    def _work(self):
        try:
            self._machine = machine.examine(self._folder / "probe", self._on_gpu)
        except machine.Refusal as refusal:
            self._refusal = str(refusal)
        except Exception:
            self._refusal = f"the machine could not be examined:\n{traceback.format_exc()}"
        for result in self._results:
            if self._machine and not self._stopping.is_set():
                self._run_case(result)

    def _run_case(self, result):
        verb = "running" if self._on_gpu else "rehearsing"
        print(f"gpu-check: {verb} {result.name}", file=sys.stderr, flush=True)
        started = time.monotonic()
        case = Case(self._machine, self._folder / result.name, started + self._case_timeout, result)
        try:
            CASES[result.name](case)
        except CannotGoOn as why:
            result.failures.append(str(why))
        except Exception:
            result.failures.append(f"the check itself failed:\n{traceback.format_exc()}")
        result.seconds, result.is_finished = time.monotonic() - started, True
