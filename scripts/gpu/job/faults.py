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


def write_out_of_bounds(device):
    """The driver answers that with an Xid."""
    if device.type != "cuda":
        raise_error(device)
    storage = torch._C._construct_storage_from_data_pointer(1 << 44, device, 1 << 22)
    torch.empty(0, device=device).set_(storage).fill_(1)
    torch.cuda.synchronize()


def die_heavy(device):
    """With much memory pinned and on the GPU, which the kernel takes long to free."""
    ballast = [torch.ones(1 << 28)]
    if device.type == "cuda":
        ballast += [torch.empty(1 << 30, pin_memory=True), torch.ones(1 << 30, device=device)]
    kill_self(device)


FAULTS = {
    "xid": write_out_of_bounds,
    "heavy": die_heavy,
    "crash": raise_error,
    "kill": kill_self,
    "hang": hang_on_host,
    "kernel": run_endless_kernel,
    "timeout": hang_on_host,
}
