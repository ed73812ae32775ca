"""A rankguard in front of its launcher. It has the hub, owns the exit code, and may try again."""

import select
from collections.abc import Callable

from rankguard_launcher.drivers.hub.hub import Hub
from rankguard_launcher.drivers.hub.leadership import Leadership
from rankguard_launcher.model import codes
from rankguard_launcher.model import protocol as p
from rankguard_launcher.model import verdict as v
from rankguard_launcher.model.settings import Settings
from rankguard_launcher.sinks import summary
from rankguard_launcher.sites import launchline, tickets
from rankguard_launcher.sites.launch import Launch
from rankguard_launcher.system import shm
from rankguard_launcher.system.ending import Ending
from rankguard_launcher.system.loop import Loop
from rankguard_launcher.system.procfs import Process
from rankguard_launcher.system.runtime import Runtime

_LAUNCHER_WAIT = 0.2  # after the code is known and a rank is missing; and then from TERM to KILL
_STOPS = p.Signalled | p.Noticed | p.Lost


def run(runtime: Runtime, launch: Launch, settings: Settings, command: list[str]) -> int:
    runtime.guard.bequeath(patience=settings.term_grace)
    leadership = Leadership(runtime, settings, command)
    restarts = 0
    while True:
        hub = leadership.new_hub(launch.size, in_front=True, variables=launch.hidden)
        verdict = _attempt(runtime, launch, settings, hub)
        if restarts == settings.max_restarts or not _may_restart(runtime, settings, hub, verdict):
            leadership.conclude(verdict)
            return verdict.code
        restarts += 1
        record = leadership.record
        record.end_attempt(verdict)
        record.note(v.Verdict(0))
        runtime.say(summary.headline(verdict.causes[0]))
        runtime.say(f"starting a fresh world: restart {restarts} of {settings.max_restarts}")


def _attempt(runtime: Runtime, launch: Launch, settings: Settings, hub: Hub) -> v.Verdict:
    loop, running = runtime.loop, len(launch.commands)

    def exited(status: int) -> None:
        nonlocal running
        running -= 1
        if not running or not hub.job.roster.all_joined:
            hub.post(p.LauncherExited(launch.name, status if status >= 0 else 128 - status))

    # Where we can, we go round the launcher: Hydra gives up on input that is read slowly, and dies
    # of a closed output, which Open MPI 5 never passes on.
    hub.shares_output = launch.size is not None
    hub.carries_input |= not any(map(_places_input, launch.commands))
    environ = launch.environ | dict.fromkeys(tickets.VARIABLES, hub.ticket)
    for argv in launch.commands:
        try:
            fds = {0: runtime.null} if hub.carries_input else {}
            runtime.children.spawn(argv, environ, exited, fds)
        except OSError as error:
            running -= 1
            hub.post(
                p.Failed(
                    v.SETUP_FAILED, codes.CANNOT_RUN, f"cannot run {argv[0]}: {error.strerror}"
                )
            )
    if not launch.may_queue:
        hub.job.expect_ranks(loop.now)
    runtime.listen(hub.post)
    hub.run()
    runtime.listen(None)
    verdict, roster = hub.job.verdict(), hub.job.roster
    # Nobody sees the codes under our own mpiexec, which would only complain and linger.
    hub.dismiss(0 if launch.size else verdict.code)
    is_whole = len(roster.reachable) == roster.size and not verdict.left
    wait = max(
        hub.job.shutdown_by + settings.term_grace - loop.now - _LAUNCHER_WAIT if is_whole else 0,
        _LAUNCHER_WAIT,
    )
    patience = max(settings.term_grace, 3) if verdict.causes else wait
    lingers = not _await_launcher(loop, lambda: not running, patience, wait)
    if lingers and verdict.causes and is_whole and not launch.size:
        runtime.say(f"{launch.name} outlasted its ranks and is being ended; output may be lost")
    elif lingers and not verdict.causes:
        message = f"{launch.name} had not exited by the shutdown deadline, though all ranks had"
        hint = "Output may be lost. Check what reads it, or raise --stop-timeout."
        verdict = verdict._replace(
            code=codes.TIMED_OUT, causes=(p.Cause(v.DEADLINE, codes.TIMED_OUT, message, hint=hint),)
        )
    hub.close()
    return verdict._replace(left=(*verdict.left, *_clear(runtime, is_whole)))


def _places_input(argv: list[str]) -> bool:
    """srun gives input to every task, and an mpirun may have been told to whom."""
    is_srun = launchline.is_srun(launchline.launcher_of(argv))
    return is_srun or any(w.lstrip("-").startswith("stdin") for w in argv)


def _await_launcher(loop: Loop, exited: Callable[[], bool], patience: float, most: float) -> bool:
    """Its patience starts afresh while it is passing the job's output on to a slow reader."""
    limit, give_up_at = loop.now + most, loop.now + patience
    while (left := min(limit, give_up_at) - loop.now) > 0:
        if loop.run_until(exited, min(left, _LAUNCHER_WAIT)):
            return True
        if len(select.select((), (1, 2), (), 0)[1]) < 2:
            give_up_at = loop.now + patience
    return False


def _clear(runtime: Runtime, is_whole: bool) -> list[str]:
    """End the launcher, if it hangs, and whatever has fallen to us."""
    left: list[list[Process]] = []
    processes = runtime.children.everything()
    files = shm.files_of(processes)
    ending = Ending(runtime, 2 * _LAUNCHER_WAIT, runtime.loop.now, processes)
    ending.on_empty, runtime.children.after_reaping = left.append, ending.look
    runtime.children.reap()
    runtime.loop.run_until(lambda: left)
    shm.remove(files, cut_short=not is_whole)
    return [str(process) for process in left[0]]


def _may_restart(runtime: Runtime, settings: Settings, hub: Hub, verdict: v.Verdict) -> bool:
    job = hub.job
    if verdict.status != "FAILED" or hub.told_to_stop or verdict.left:
        return False
    if job.findings.has(v.SETUP_FAILED) or job.launcher.front_is_lost:
        return False

    def told_to_stop() -> bool:
        return hub.told_to_stop or any(isinstance(event, _STOPS) for event in runtime.unheard)

    wait = settings.parting_time if hub.lost_in_silence else 0
    runtime.read_signals()
    return not runtime.loop.run_until(told_to_stop, wait)
