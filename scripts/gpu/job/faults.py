"""The ways in which a rank goes wrong. The check looks for these names in rankguard's stacks."""

import ctypes
import os
import signal
import time

import torch


def raise_error(device):
    raise RuntimeError("this rank fails on purpose")


def kill_self(device):
    os.kill(os.getpid(), signal.SIGKILL)


def hang_on_host(device):
    time.sleep(3600)


def run_endless_kernel(device):
    if device.type == "cuda":
        torch.cuda._sleep(2**62)  # clock cycles
        torch.cuda.synchronize()
    else:
        ctypes.CDLL(None).sleep(3600)


FAULTS = {
    "crash": raise_error,
    "kill": kill_self,
    "hang": hang_on_host,
    "kernel": run_endless_kernel,
    "timeout": hang_on_host,
}
