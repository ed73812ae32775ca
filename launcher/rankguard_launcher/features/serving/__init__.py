"""A served job: a server on every rank, and on rank 0 the task and the stop helper too."""

import os
import signal
from typing import Any

from rankguard_launcher.drivers.agent.plugin import Command, RankPlugin
from rankguard_launcher.drivers.agent.processes import Processes
from rankguard_launcher.features.serving.batches import Batches
from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.sites import mpi, placement
from rankguard_launcher.system import guard, procfs, python
from rankguard_launcher.system.link import Link

# Slurm may send these to every process, and neither a server nor the helper is to die of them.
_USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


class Serving(RankPlugin):
    def __init__(self, rank: Processes) -> None:
        super().__init__(rank)
        settings = rank.settings
        self._server = settings.follower if rank.place.rank else settings.leader
        self._helper = settings.stop_helper
        self._is_built_in = not (settings.server or self._server)
        self._batches = Batches(rank.parent, self._is_built_in, rank.send)
        self._stop = {
            "_RANKGUARD_STOP_ADDRESS": f"ipc://@rankguard-{os.urandom(12).hex()}",
            "_RANKGUARD_STOP_KEY": os.urandom(32).hex(),
        }
        rank.callers.takers |= {"server": self._attach, "client": self._batches.attach_client}

    def prepare(self, command: Command) -> None:
        rank, environment = self.rank, self.rank.environment
        if rank.settings.server:
            from rankguard_launcher.features.serving import trtllm

            environment.shared |= trtllm.variables(
                environment.base, rank.place, rank.settings, self._warn
            )
            self._server = self._server or (trtllm.FOLLOWER if rank.place.rank else trtllm.LEADER)
            self._helper = self._helper or python.command("rankguard._servers.stop", "trtllm")
        own = rank.settings.interface or "", "helper" if self._helper else ""
        command.argv = self._server or python.command("rankguard._servers.server", *own)
        command.environ, command.is_built_in = (
            environment.in_world() | self._stop,
            self._is_built_in,
        )
        command.blocked = (*guard.ENDING, *_USER_SIGNALS) if self._is_built_in else ()

    async def started(self) -> None:
        rank = self.rank
        if rank.place.rank == 0:
            task = Command("task", rank.job["command"], rank.environment.outside_world())
            task.cpus = placement.launchers_cpus(rank.place, rank.parent.environ, rank.parent.pid)
            if rank.settings.server and os.isatty(rank.parent.streams[0]):
                task.fds[0] = rank.parent.null  # as under TensorRT-LLM's own script
            await rank.spawn(task)

    async def obey(self, order: p.Message) -> None:
        if not isinstance(order, p.StopServers):
            self._batches.obey(order)
        elif self._is_built_in and not self._helper:
            self._batches.stop()
        else:
            argv = self._helper or python.command("rankguard._servers.stop")
            helper = Command("helper", argv, self.rank.environment.outside_world() | self._stop)
            helper.blocked = _USER_SIGNALS
            await self.rank.spawn(helper)

    def ending(self) -> None:
        """A server that is starting would not report a TERM that a thread of MPI_Init's took."""
        server = self.rank.children.get("rank")
        is_starting = self._is_built_in and not self._batches.is_ready
        if server and is_starting and server.status is None and (one := procfs.find(server.pid)):
            one.send(signal.SIGKILL)

    async def finish(self) -> None:
        if self.rank.settings.server:
            from rankguard_launcher.features.serving import trtllm

            trtllm.remove_temporary_workspace()

    def _warn(self, words: str) -> None:
        self.rank.send(p.Warn("server", words))

    def _attach(self, link: Link, pid: int, role: str) -> None:
        self.rank.activity.attach(link, pid, role, self._hear_server)
        self._batches.attach_server(link, self.rank.activity.programs[-1])

    def _hear_server(self, message: Any) -> None:
        rank, mismatch = self.rank, self.rank.world.mismatch
        match message:
            case ["library", vendor]:
                mismatch.vendor = vendor
                rank.send(p.EnteredMpiInit())
            case ["no-mpi", why]:
                problem = f"no MPI library: {why}"
                rank.send(p.Failed(v.SETUP_FAILED, codes.CANNOT_START, problem, "", mpi.INSTALL))
            case ["wrong-size", size]:
                rank.send(mismatch.wrong_size(size))
            case ["signal", signum]:
                rank.signals.came_to_server(signum)
            case ["severed" | "broken" as what, how, *traceback]:
                rank.children["rank"].announce(
                    1, how, "".join(traceback), by_peer=what == "severed"
                )
            case _:
                if message == ["ready"]:
                    rank.world.note_shared_memory()
                self._batches.hear_server(message)
