"""What every event does in every stage of a run.

A restart is AwaitingLauncher to RunningHook. A signal then cancels it, and the job ends with the
verdict of the attempt that failed; a second TERM finds nothing more to do. Once the next attempt
has begun, signals are that attempt's: see attempt/table.py.
"""

from collections.abc import Callable
from typing import TypeVar

from rankguard_launcher.model import protocol as p
from rankguard_launcher.rules.attempt import table as attempt
from rankguard_launcher.rules.run import moves, regrouping, restarts, stages, succession
from rankguard_launcher.rules.run.state import State
from rankguard_launcher.rules.table import Stages, Table, nothing

E = TypeVar("E", bound=p.Message)
Rule = Callable[[State, int, E], None]  # the run, the sender's rank, and the event

TABLE = Table(stages.Stage)
PREPARING, AWAITING_HOSTS, TAKING_OVER, ATTEMPTING, AWAITING_LAUNCHER, SWEEPING = TABLE.columns[:6]
PARTING, CHECKING_HOST, REGROUPING, DELAYING, CHECKING_SAVES, RUNNING_HOOK = TABLE.columns[6:12]
RECORDING, REQUEUEING = TABLE.columns[12:]
STARTING = PREPARING | AWAITING_HOSTS
BETWEEN = PARTING | CHECKING_HOST | REGROUPING | DELAYING | CHECKING_SAVES | RUNNING_HOOK
UNDER_WAY = ATTEMPTING | AWAITING_LAUNCHER | SWEEPING | BETWEEN
ALWAYS = STARTING | TAKING_OVER | UNDER_WAY | RECORDING | REQUEUEING


def on(event: type[E], row: dict[Stages, Rule[E]]) -> None:
    TABLE.add(event, "", row)


# fmt: off
# Signals and notices. Lost from the hub itself means that its guard was killed.
for kind in p.Signalled, p.Lost:
    on(kind,                  {PREPARING: moves.stop_preparing,
                               AWAITING_HOSTS: regrouping.stop_awaiting_hosts,
                               TAKING_OVER: succession.leave_unless_stopped,
                               ATTEMPTING: succession.leave_after_save,
                               AWAITING_LAUNCHER | SWEEPING: succession.leave_after_sweep,
                               BETWEEN: succession.leave_between_attempts,
                               RECORDING: nothing,
                               REQUEUEING: moves.hurry})
on(p.Noticed,                 {STARTING | ATTEMPTING: moves.stop_attempt,
                               TAKING_OVER | AWAITING_LAUNCHER | SWEEPING: moves.forbid_restart,
                               BETWEEN: restarts.cancel,
                               RECORDING | REQUEUEING: nothing})
on(p.Paused,                  {ALWAYS: moves.suspend})
on(stages.StopCommand,        {ALWAYS: moves.note_stop_command})
on(stages.RestartCalled,      {ATTEMPTING: restarts.renew, ALWAYS - ATTEMPTING: nothing})
on(stages.TimeLeft,           {ALWAYS: moves.time_margin})

# From stage to stage
on(stages.Prepared,           {PREPARING: regrouping.await_hosts_or_begin,
                               ALWAYS - PREPARING: nothing})
on(p.Joined,                  {ATTEMPTING: moves.admit, ALWAYS - ATTEMPTING: nothing})
on(stages.LauncherGone,       {ATTEMPTING: moves.note_launcher_gone,
                               AWAITING_LAUNCHER: moves.sweep,
                               BETWEEN: restarts.lose_launcher,
                               ALWAYS - ATTEMPTING - AWAITING_LAUNCHER - BETWEEN: nothing})
on(p.LauncherExited,          {ATTEMPTING: moves.to_attempt,
                               AWAITING_LAUNCHER: moves.judge_launcher,
                               ALWAYS - ATTEMPTING - AWAITING_LAUNCHER: nothing})
on(stages.OutputBlocked,      {AWAITING_LAUNCHER: moves.wait_for_reader,
                               ALWAYS - AWAITING_LAUNCHER: nothing})
on(stages.LauncherWorks,      {AWAITING_LAUNCHER: moves.wait_for_launcher,
                               ALWAYS - AWAITING_LAUNCHER: nothing})
on(stages.Swept,              {SWEEPING: restarts.restart_or_record, ALWAYS - SWEEPING: nothing})
on(stages.HostChecked,        {CHECKING_HOST: restarts.hear_check, ALWAYS - CHECKING_HOST: nothing})
on(stages.SavesChecked,       {CHECKING_SAVES: restarts.judge_saves,
                               ALWAYS - CHECKING_SAVES: nothing})
on(stages.HookDone,           {RUNNING_HOOK: restarts.note_hook_done,
                               ALWAYS - RUNNING_HOOK: nothing})
on(stages.Recorded,           {RECORDING: moves.requeue_or_finish, ALWAYS - RECORDING: nothing})
on(stages.RequeueSettled,     {REQUEUEING: moves.finish, ALWAYS - REQUEUEING: nothing})
on(stages.StageTimeUp,        {PREPARING: regrouping.await_hosts_or_begin,
                               AWAITING_HOSTS: regrouping.start_or_give_up,
                               AWAITING_LAUNCHER: moves.launcher_is_late,
                               REGROUPING: restarts.go_on_with_those_present,
                               TAKING_OVER: succession.lose_majority,
                               PARTING: succession.part,
                               DELAYING: restarts.check_saves,
                               CHECKING_SAVES: restarts.announce,
                               RUNNING_HOOK: restarts.restart,
                               ATTEMPTING | SWEEPING | CHECKING_HOST
                               | RECORDING | REQUEUEING: nothing})
on(stages.Tick,               {ALWAYS: nothing})

# Hosts that come by themselves
on(stages.HostsChanged,       {AWAITING_HOSTS: regrouping.count,
                               TAKING_OVER: succession.go_on_with_majority,
                               UNDER_WAY: succession.note_hosts,
                               PREPARING | RECORDING | REQUEUEING: regrouping.note})
on(stages.HostDisagrees,      {STARTING: regrouping.refuse, ALWAYS - STARTING: nothing})
on(stages.TookOver,           {PREPARING: succession.take_over, ALWAYS - PREPARING: nothing})
on(stages.EndAgreed,          {ALWAYS: succession.note_agreement})
on(p.JobMoved,                {STARTING: succession.make_way, ALWAYS - STARTING: nothing})
on(stages.TimeToGrow,         {ATTEMPTING: regrouping.grow, ALWAYS - ATTEMPTING: nothing})

# All else is the attempt's own.
for other in {event for event, _ in attempt.TABLE.rows} - {event for event, _ in TABLE.rows}:
    TABLE.add(other, "",      {ATTEMPTING: moves.to_attempt, ALWAYS - ATTEMPTING: nothing})
# fmt: on
