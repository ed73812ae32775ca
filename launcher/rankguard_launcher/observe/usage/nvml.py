"""What NVIDIA's driver says of the GPUs that some processes use. It may block."""

import contextlib


def usage(pids: set[int]) -> dict[str, float]:
    """Empty where there is no NVML. The share is the device's, whoever else uses it."""
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:  # its errors have no common base until it is loaded
        return {}
    shares, memory = [], 0
    with contextlib.suppress(pynvml.NVMLError):
        for index in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):  # it is another job's, or has fallen off
                device = pynvml.nvmlDeviceGetHandleByIndex(index)
                users = pynvml.nvmlDeviceGetComputeRunningProcesses(device)
                if ours := [user for user in users if user.pid in pids]:
                    memory += sum(user.usedGpuMemory or 0 for user in ours)
                    shares.append(pynvml.nvmlDeviceGetUtilizationRates(device).gpu)
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlShutdown()
    facts: dict[str, float] = {"gpu_memory_bytes": memory} if memory else {}
    return facts | ({"gpu_percent": max(shares)} if shares else {})
