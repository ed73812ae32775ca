"""The functions that ranks run. They are in a module so that every tool pickles them by name."""

import os
import time


def nothing(*_):
    return None


def peak_memory(*_):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def pid():
    return os.getpid()


def wait_to_be_killed():
    with open(f"pid.{os.getpid()}", "w"):
        pass
    time.sleep(1000)


def median_time(call, count, pause=0.0):
    times = []
    for _ in range(count):
        time.sleep(pause) if pause else None
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return sorted(times)[count // 2]


def total(array):
    return array.sum()


def same(item):
    return item


def memory_with(array):
    array.sum()
    return peak_memory()
