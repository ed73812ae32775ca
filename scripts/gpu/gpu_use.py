"""The checks on who uses the GPUs, while a job runs and after it.

A measure counts only if it has shown the running ranks. One that cannot see them could not see a
leftover either, so its checks are not run.
"""

import time
from pathlib import Path

from gpu import processes
from gpu.job import plan

NEEDS_GPU = "it needs a GPU"
_HOLDERS = "only the ranks have CUDA memory mapped"
_CONTEXTS = "the GPUs have one context for each rank"
_NO_CONTEXT = "no CUDA context is left"
_NO_MEMORY = "no GPU memory is left"
_NOISE = 32  # MiB; far less than one context
_RELEASE_WAIT = 5  # the driver may free a process's memory after the process is gone


class GpuUse:
    """Make it before the job starts."""

    def __init__(self, meter, result):
        self._meter, self._result = meter, result
        self._before = meter and meter.read()
        self._sees_contexts = self._sees_memory = False

    def check_running(self, rank_pids):
        if not self._meter:
            self._skip(NEEDS_GPU, _HOLDERS, _CONTEXTS)
            return
        holders = [process for process in processes.alive() if _maps_cuda_memory(process.pid)]
        others = [process for process in holders if process.pid not in rank_pids]
        if others or len(holders) == len(rank_pids):
            self._result.check(not others, f"that {_HOLDERS}", f"also {processes.names(others)}")
        else:
            self._skip("/proc does not show the ranks' CUDA memory", _HOLDERS)
        mebibytes, contexts = self._growth()
        self._sees_memory, self._sees_contexts = mebibytes > _NOISE, contexts >= plan.RANKS
        if self._sees_contexts:
            self._result.equal("the number of new CUDA contexts", contexts, plan.RANKS)
        else:
            self._skip("NVML did not list the ranks", _CONTEXTS)

    def check_ended(self):
        if not self._meter:
            self._skip(NEEDS_GPU, _NO_CONTEXT, _NO_MEMORY)
            return
        mebibytes, contexts = self.await_release()
        if self._sees_contexts or contexts > 0:
            self._result.check(contexts <= 0, f"that {_NO_CONTEXT}", f"{contexts} more than before")
        else:
            self._skip("NVML did not list the ranks", _NO_CONTEXT)
        if self._sees_memory or mebibytes > _NOISE:
            more = f"{mebibytes} MiB more than before"
            self._result.check(mebibytes <= _NOISE, f"that {_NO_MEMORY}", more)
        else:
            self._skip("NVML did not show the ranks' memory", _NO_MEMORY)

    def await_release(self):
        """Returns the MiB and the contexts that are still held."""
        deadline = time.monotonic() + _RELEASE_WAIT
        while True:
            mebibytes, contexts = self._growth()
            if (mebibytes <= _NOISE and contexts <= 0) or time.monotonic() > deadline:
                return mebibytes, contexts
            time.sleep(0.1)

    def _growth(self):
        if not self._meter:
            return 0, 0
        pairs = zip(self._before, self._meter.read(), strict=True)
        return [0 if None in (before, now) else now - before for before, now in pairs]

    def _skip(self, reason, *checks):
        for check in checks:
            self._result.skip(check, reason)


def _maps_cuda_memory(pid):
    """A CUDA context maps this device. A process that has only imported PyTorch does not."""
    try:
        return b"/dev/nvidia-uvm" in Path(f"/proc/{pid}/maps").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return False
