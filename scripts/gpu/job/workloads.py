"""One small model, trained in three ways. Every run of one way gives the same weights."""

import array
import hashlib
import time

import torch
import torch.distributed as dist
from torch import nn

_BATCH, _INPUTS, _HIDDEN = 64, 32, 256


def make_batch(step, rank):
    generator = torch.Generator().manual_seed(step * 1000 + rank)
    return torch.randn(_BATCH, _INPUTS, generator=generator)


class Training:
    """One rank on its own. Subclasses add the collectives."""

    def __init__(self, device, group=None):
        torch.manual_seed(0)
        layers = nn.Linear(_INPUTS, _HIDDEN), nn.Tanh(), nn.Linear(_HIDDEN, 2)
        self.device, self.group = device, group
        self.model = self.wrap(nn.Sequential(*layers).to(device))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01, momentum=0.9)

    def wrap(self, model):
        return model

    def share_gradients(self):
        pass

    def step(self, batch):
        """Returns the loss, once the device has finished the step."""
        return self.update(batch.to(self.device)).item()

    def update(self, batch):
        loss = (self.model(batch) - batch[:, :2]).square().mean()
        loss.backward()
        self.share_gradients()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def pause(self, wait):
        wait()

    def weights(self):
        return [parameter.detach() for parameter in self.model.parameters()]

    def digest(self):
        values = torch.cat([tensor.flatten() for tensor in self.weights()]).tolist()
        return hashlib.sha256(array.array("f", values)).hexdigest()[:16]

    def close(self):
        pass


class Ddp(Training):
    def wrap(self, model):
        return nn.parallel.DistributedDataParallel(model, process_group=self.group)


class Fsdp(Training):
    def wrap(self, model):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh(self.device.type, (dist.get_world_size(),))
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        return model

    def weights(self):
        return [shard.full_tensor() for shard in super().weights()]


class Graph(Training):
    """At the pause it captures a whole step, collectives included, and from then on replays it.

    The steps before are the warm-up that a capture needs. On the CPU nothing is captured.
    """

    graph = None

    def __init__(self, device, group=None):
        if device.type == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
        super().__init__(device, group)

    def share_gradients(self):
        for parameter in self.model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad.div_(dist.get_world_size())

    def pause(self, wait):
        if self.device.type != "cuda":
            wait()
            return
        self.batch = torch.zeros(_BATCH, _INPUTS, device=self.device)
        torch.cuda.synchronize()
        time.sleep(0.5)  # for NCCL's watchdog to stop querying the events of earlier collectives
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=torch.cuda.current_stream()):
            self.loss = self.update(self.batch)
            wait()  # a CUDA call from rankguard's thread in this process would break the capture

    def step(self, batch):
        if self.graph is None:
            return super().step(batch)
        self.batch.copy_(batch)
        self.graph.replay()
        return self.loss.item()

    def close(self):
        if self.graph is not None:
            self.graph.reset()  # destroy_process_group waits for every graph that holds collectives


WORKLOADS = {"ddp": Ddp, "fsdp": Fsdp, "graph": Graph}
