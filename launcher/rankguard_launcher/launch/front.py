"""A rankguard in front of its launcher. It has the hub, owns the exit code, and may try again."""

import select
from collections.abc import Callable
from math import inf

from rankguard._wire import net
from rankguard_launcher.drivers import ending
from rankguard_launcher.drivers.hub.hub import Hub
from rankguard_launcher.launch import here
from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.ending.leftovers import Work
from rankguard_launcher.rules.run import stages
from rankguard_launcher.rules.run.moves import LAUNCHER_WAIT
from rankguard_launcher.rules.run.state import Form
from rankguard_launcher.sites import launchline, slurm, tickets
from rankguard_launcher.sites.launch import Launch, direct, given, on_hosts
from rankguard_launcher.sites.placement import Place
from rankguard_launcher.system import guard
from rankguard_launcher.system.inflight import inspect
from rankguard_launcher.system.runtime import Main

_SAY_AFTER = 30.0
_NO_KILL = "SLURM_NO_KILL"


async def run(runtime: Main, launch: Launch, settings: Settings, command: list[str]) -> int:
    runtime.notes.add(patience=settings.term_grace)
    return await Front(runtime, launch, settings, command).serve()


class Front(Hub):
    def __init__(
        self, runtime: Main, launch: Launch, settings: Settings, command: list[str]
    ) -> None:
        pool: list[str] = []
        if launch.line and settings.max_restarts:
            from rankguard_launcher.sites import hostpool

            pool = hostpool.of(launch.line)
        form = Form(net.machine(), launch.size, launch.name, launch.may_queue, pool)
        super().__init__(runtime, settings, command, form)
        self.variables, self._launch, self._line = dict(launch.hidden), launch, launch.line
        self._for_srun: dict[str, str] = {}
        if slurm.batch_node() and launch.line and settings.peer_timeout < inf:
            # Or Slurm would kill the deputy with the step, just as it finds this node down.
            self._for_srun = {_NO_KILL: "set"}
            self.variables[_NO_KILL] = launch.environ.get(_NO_KILL)
        self._running = 0

    async def launch(self) -> None:
        if self.run.restarts and self._line:
            self._launch = self._relaunch(self._line)
        launch, links = self._launch, self.links
        # Where we can, we go round the launcher: Hydra gives up on input that is read slowly, and
        # dies of a closed output, which Open MPI 5 never passes on.
        links.shares_output = launch.size is not None
        is_as_bare = self.settings.is_passive and launch.size is None
        links.carries_input |= not (is_as_bare or _places_input(launch.argv))
        environ = self._for_srun | launch.environ | dict.fromkeys(tickets.VARIABLES, links.ticket)
        try:
            await self._start(environ)
        except OSError as error:
            message = f"cannot run {(launch.argv or [launch.name])[0]}: {error.strerror}"
            self.post(p.Failed(v.SETUP_FAILED, codes.CANNOT_RUN, message))
            if not self._running:
                self.post(stages.LauncherGone())

    async def check_host(self, order: stages.CheckHost, is_called_off: Callable[[], object]) -> str:
        from rankguard_launcher.launch import host_check

        assert self._line
        check = order, dict(self.run.hosts.plan)[self.run.hosts.bad[0]], is_called_off
        return await host_check.run(self.runtime, self.settings, self._line, *check)

    async def sweep(self, order: p.Sweep) -> list[str]:
        return await ending.sweep(self.runtime, order)

    def dismissed(self) -> None:
        self.loop.start(self._watch_launcher())

    async def _watch_launcher(self) -> None:
        """It may be held up by a slow reader, or by processes that the ranks have spawned."""

        def is_over() -> bool:
            return not isinstance(self.run.stage, stages.AwaitingLauncher)

        work, say_at = Work(), self.loop.now + _SAY_AFTER
        while not is_over():
            if len(select.select((), (1, 2), (), 0)[1]) < 2:
                self.post(stages.OutputBlocked())
                say_at = self.loop.now + _SAY_AFTER
            if await self.loop.until(is_over, LAUNCHER_WAIT):
                return
            if work.is_new(inspect(self.runtime.children.everything()), self.loop.now):
                self.post(stages.LauncherWorks())
            if self.loop.now > say_at and not self.run.attempt.findings.causes:
                self.runtime.say(
                    f"the ranks have finished; waiting for {self._launch.name} to exit"
                )
                say_at = inf

    def _relaunch(self, line: launchline.CommandLine) -> Launch:
        from rankguard_launcher.sites import hostpool

        hosts, line = self.run.hosts, hostpool.keeping_logs(line, self.run.restarts + 1)
        if hosts.has_changed:
            return on_hosts(line, dict(hosts.plan), hosts.has_shrunk)
        return given(line)

    async def _start(self, environ: dict[str, str]) -> None:
        launch, runtime = self._launch, self.runtime
        if not launch.argv:
            self._start_without_launcher(environ)
            return
        # Slurm tells us whom it has signalled only through an agent that is inside the step.
        is_ours = launch.size is not None
        is_ahead = is_ours or not (slurm.job_id() or launchline.is_srun(launch.name))
        fork_agent = here.reserve_agent(runtime, environ, is_ours) if is_ahead else None
        fds = {0: runtime.null} if self.links.carries_input else {}
        # Slurm may signal every process, and our own mpiexec must not answer by killing the ranks.
        blocked = (*guard.ENDING, *guard.NOTICES) if is_ours and slurm.job_id() else ()
        try:
            await runtime.children.spawn(launch.argv, environ, self._exited, fds, blocked)
            self._running += 1
        except OSError as error:
            if not self._does_without_mpiexec(f"cannot be run ({error.strerror})"):
                raise
        finally:
            if fork_agent:
                fork_agent()

    def _start_without_launcher(self, environ: dict[str, str]) -> None:
        size = self._launch.size or 1
        for rank in range(size):
            here.start_parent(self.runtime, environ, Place(rank, size), self._exited)
            self._running += 1

    def _does_without_mpiexec(self, what: str) -> bool:
        """A job that may not need MPI outlives an mpiexec of ours that has started no rank."""
        launch, attempt = self._launch, self.run.attempt
        if not (launch.size and launch.argv) or self.links.by_rank or attempt.roster.members:
            return False
        if self.settings.serve or attempt.is_ending:
            return False
        without = "so the ranks start without it, and cannot use MPI"
        self.runtime.say(f"{launch.argv[0]} {what}, {without}")
        self._launch = direct(launch.size)
        self._start_without_launcher(
            launch.environ | dict.fromkeys(tickets.VARIABLES, self.links.ticket)
        )
        return True

    def _exited(self, status: int) -> None:
        self._running -= 1
        if self._does_without_mpiexec(f"exited with {status if status >= 0 else 128 - status}"):
            return
        if not self._running or not self.run.attempt.roster.all_joined:
            self.post(p.LauncherExited(self._launch.name, status if status >= 0 else 128 - status))
        if not self._running:
            self.post(stages.LauncherGone())


def _places_input(argv: list[str]) -> bool:
    """srun gives input to every task, and an mpirun may have been told to whom."""
    is_srun = bool(argv) and launchline.is_srun(launchline.launcher_of(argv))
    return is_srun or any(w.lstrip("-").startswith("stdin") for w in argv)
