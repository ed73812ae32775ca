"""A backend that PyTorch takes for nccl2, and whose work Gloo does.

PyTorch's own flight recorder files its operations as it would NCCL's. Like that backend, it counts
no send or receive, and it aborts the process when a collective times out.
"""

import datetime
import os
import threading

import torch
import torch.distributed as dist

native = torch._C._distributed_c10d


class Backend(native.Backend):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, datetime.timedelta(hours=1))
        self._count, self._timeout = 0, timeout.total_seconds()
        self._options = native.Backend.Options("nccl2", timeout)

    @property
    def options(self):
        return self._options

    def getBackendName(self):
        return "nccl2"

    def getSequenceNumberForGroup(self):
        return self._count

    name, _get_sequence_number_for_group = getBackendName, getSequenceNumberForGroup

    def allreduce(self, tensors, options=None):
        self._count += 1
        (watchdog := threading.Timer(self._timeout, os.abort)).start()
        (work := self._gloo.allreduce(tensors)).wait()
        watchdog.cancel()
        return work

    def send(self, tensors, peer, tag):
        return self._gloo.send(tensors, peer, tag)

    def recv(self, tensors, peer, tag):
        return self._gloo.recv(tensors, peer, tag)


def join():
    dist.Backend.register_backend("like-nccl2", Backend, devices=["cpu"])
    dist.init_process_group("like-nccl2")
