"""A rankguard in front of its launcher. It has the hub, owns the exit code, and may try again."""

import select
from collections.abc import Callable
from math import inf

from rankguard._wire import net
from rankguard_launcher.drivers.hub.hub import Hub
from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.rules.run import stages
from rankguard_launcher.rules.run.moves import LAUNCHER_WAIT
from rankguard_launcher.rules.run.state import Form
from rankguard_launcher.sites import launchline, tickets
from rankguard_launcher.sites.launch import Launch, given, on_hosts
from rankguard_launcher.system import ending
from rankguard_launcher.system.runtime import Runtime
from rankguard_launcher.system.work import Work

_SAY_AFTER = 30.0


async def run(runtime: Runtime, launch: Launch, settings: Settings, command: list[str]) -> int:
    runtime.guard.note(patience=settings.term_grace)
    return await Front(runtime, launch, settings, command).serve()


class Front(Hub):
    def __init__(
        self, runtime: Runtime, launch: Launch, settings: Settings, command: list[str]
    ) -> None:
        pool: list[str] = []
        if launch.line and settings.max_restarts:
            from rankguard_launcher.sites import hostpool

            pool = hostpool.of(launch.line)
        form = Form(net.machine(), launch.size, launch.name, launch.may_queue, pool)
        super().__init__(runtime, settings, command, form)
        self.variables, self._launch, self._line = launch.hidden, launch, launch.line
        self._running = 0

    def begin_attempt(self) -> None:
        if self.run.restarts and self._line:
            self._launch = self._relaunch(self._line)
        launch, links = self._launch, self.links
        # Where we can, we go round the launcher: Hydra gives up on input that is read slowly, and
        # dies of a closed output, which Open MPI 5 never passes on.
        links.shares_output = launch.size is not None
        is_as_bare = self.settings.is_passive and launch.size is None
        links.carries_input |= not (is_as_bare or _places_input(launch.argv))
        environ = launch.environ | dict.fromkeys(tickets.VARIABLES, links.ticket)
        try:
            self._start(environ)
        except OSError as error:
            message = f"cannot run {(launch.argv or [launch.name])[0]}: {error.strerror}"
            self.post(p.Failed(v.SETUP_FAILED, codes.CANNOT_RUN, message))
            if not self._running:
                self.post(stages.LauncherGone())

    def vet(self, host: str, done: Callable[[str], object]) -> Callable[[], object]:
        from rankguard_launcher.drivers import vetting

        assert self._line
        return vetting.start(self.runtime, self.settings, self._line, host, done)

    def sweep(self, is_whole: bool, grace: float) -> None:
        ending.sweep(self.runtime, is_whole, grace, lambda left: self.post(stages.Swept(left)))

    def dismissed(self) -> None:
        self.loop.start(self._watch_launcher())

    async def _watch_launcher(self) -> None:
        """It may be held up by a slow reader, or by processes that the ranks have spawned."""

        def is_over() -> bool:
            return not isinstance(self.run.stage, stages.Dismissing)

        work, say_at = Work(), self.loop.now + _SAY_AFTER
        while not is_over():
            if len(select.select((), (1, 2), (), 0)[1]) < 2:
                self.post(stages.OutputBlocked())
                say_at = self.loop.now + _SAY_AFTER
            if await self.loop.until(is_over, LAUNCHER_WAIT):
                return
            if work.is_new(self.runtime.children.everything(), self.loop.now):
                self.post(stages.LauncherWorks())
            if self.loop.now > say_at and not self.run.job.findings.causes:
                self.runtime.say(
                    f"the ranks have finished; waiting for {self._launch.name} to exit"
                )
                say_at = inf

    def _relaunch(self, line: launchline.Line) -> Launch:
        from rankguard_launcher.sites import hostpool

        hosts, line = self.run.hosts, hostpool.keeping_logs(line, self.run.restarts + 1)
        if hosts.has_changed:
            return on_hosts(self.settings, line, dict(hosts.plan), hosts.has_shrunk)
        return given(self.settings, line)

    def _start(self, environ: dict[str, str]) -> None:
        launch, children = self._launch, self.runtime.children
        if launch.size is None:
            fds = {0: self.runtime.null} if self.links.carries_input else {}
            children.spawn(launch.argv, environ, self._exited, fds)
            self._running += 1
            return
        from rankguard_launcher.drivers import local

        settings = self.settings
        for main in local.starters(launch, environ, settings.startup_timeout, not settings.serve):
            children.fork(main, self._exited)
            self._running += 1

    def _exited(self, status: int) -> None:
        self._running -= 1
        if not self._running or not self.run.job.roster.all_joined:
            self.post(p.LauncherExited(self._launch.name, status if status >= 0 else 128 - status))
        if not self._running:
            self.post(stages.LauncherGone())


def _places_input(argv: list[str]) -> bool:
    """srun gives input to every task, and an mpirun may have been told to whom."""
    is_srun = bool(argv) and launchline.is_srun(launchline.launcher_of(argv))
    return is_srun or any(w.lstrip("-").startswith("stdin") for w in argv)
