"""What every event does in every stage.

    Joining -> Running -> Draining -> Stopping -> Ending -> Done
                  |  \\______ Saving (a signal came) ______/
                   \\________ Reacting (a rank died) ____/

Any stage can go straight to Ending. In Done, nothing changes.
"""

from collections.abc import Callable
from typing import TypeVar

from rankguard_launcher.model import protocol as p
from rankguard_launcher.rules.attempt import (
    devices,
    ending,
    exits,
    losses,
    rollcall,
    serving,
    signals,
    stages,
    startup,
    watchdog,
)
from rankguard_launcher.rules.attempt.state import State
from rankguard_launcher.rules.table import Stages, Table, nothing

E = TypeVar("E", bound=p.Message)
Rule = Callable[[State, int, E], None]  # the job, the sender's rank, and the event

TABLE = Table(stages.Stage)
JOINING, RUNNING, SAVING, REACTING, DRAINING, STOPPING, ENDING = TABLE.columns
WORKING = RUNNING | SAVING
WINDING_DOWN = DRAINING | STOPPING
STARTED = WORKING | REACTING | WINDING_DOWN
LIVE = JOINING | STARTED
ALWAYS = LIVE | ENDING


def on(event: type[E], row: dict[Stages, Rule[E]], role: str = "") -> None:
    TABLE.add(event, role, row)


# fmt: off
# Start-up
on(p.Joined,                  {JOINING: startup.admit,
                               STARTED: startup.refuse,
                               ENDING: startup.dismiss})
on(p.EnteredMpiInit,          {ALWAYS: startup.note_mpi_init})
on(p.FinishedMpiInit,         {ALWAYS: startup.note_initialized})
on(p.Ready,                   {ALWAYS: startup.note_ready})
on(p.Failed,                  {ALWAYS: ending.fail})

# Ranks' exits
on(p.Ended,                   {LIVE: exits.rank_ended, ENDING: exits.note_end}, role="rank")
on(p.Failing,                 {LIVE: exits.take_hint, ENDING: nothing})
on(p.WrapperWentOn,           {ALWAYS: exits.note_outlived})
on(p.Waiting,                 {LIVE: exits.note_waiting, ENDING: nothing})
on(p.RollCallAnswer,          {LIVE: exits.hear_roll_call, ENDING: nothing})
on(p.AbortedWithZero,         {RUNNING: exits.conclude, ALWAYS - RUNNING: nothing})

# A served job
on(p.Connected,               {ALWAYS: serving.note_connection})
on(p.Ended,                   {LIVE: serving.task_ended,
                               ENDING: serving.note_task_end}, role="task")
on(p.Ended,                   {STOPPING | ENDING: serving.helper_ended,
                               LIVE - STOPPING: nothing}, role="helper")
on(p.BatchFailed,             {LIVE: serving.batch_failed, ENDING: nothing})
on(p.ServerRaised,            {LIVE: serving.note_raised, ENDING: nothing})
on(p.BatchDrained,            {ALWAYS: serving.batch_drained})
on(p.BatchSeen,               {ALWAYS: serving.batch_seen})
on(p.Interrupt,               {STARTED: serving.interrupt, JOINING | ENDING: nothing})
on(p.InterruptIgnored,        {STARTED: serving.name_uninterrupted, JOINING | ENDING: nothing})
on(p.Idle,                    {WINDING_DOWN: serving.drained, ALWAYS - WINDING_DOWN: nothing})

# Signals and notices
on(p.Signalled,               {JOINING: signals.end_at_once,
                               STARTED: signals.pass_on,
                               ENDING: signals.stop_waiting})
on(stages.RestartWanted,      {STARTED: signals.end_for_restart,
                               JOINING | ENDING: signals.kill_for_restart})
on(p.Noticed,                 {WORKING: signals.give_notice, ALWAYS - WORKING: signals.note_notice})
on(p.StepFrozen,              {LIVE: signals.hear_step, ENDING: nothing})
on(p.NoticeHeeded,            {ALWAYS: signals.note_heeded})
on(p.Relay,                   {STARTED: signals.relay, JOINING | ENDING: nothing})

# Watchdogs and losses
on(p.Progress,                {LIVE: watchdog.note_progress, ENDING: nothing})
on(p.ProcessGroup,            {LIVE: watchdog.note_group, ENDING: nothing})
on(p.Imported,                {ALWAYS: watchdog.note_import})
on(p.ColdStart,               {ALWAYS: watchdog.note_cold})
on(p.Warn,                    {ALWAYS: watchdog.warn_once})
on(p.Phases,                  {LIVE: watchdog.note_phases, ENDING: nothing})
on(p.AllPaused,               {LIVE: watchdog.note_pause, ENDING: nothing})
on(p.Diagnosed,               {ALWAYS: watchdog.diagnosed})
on(p.HardwareEvent,           {ALWAYS: devices.note_event})
on(p.GpusAnswered,            {ALWAYS: devices.note_answer})
on(p.Lost,                    {LIVE: losses.lose, ENDING: losses.note_loss})
on(p.LauncherExited,          {JOINING: losses.launcher_never_started,
                               STARTED: losses.lose_launcher,
                               ENDING: losses.note_launcher_exit})

# The end
on(p.NeedsTime,               {ENDING: ending.grant_time, LIVE: nothing})
on(p.CleanedUp,               {ALWAYS: ending.note_clean})

# Deadlines; attempt.py says when each passes
on(stages.StageTimeUp,        {JOINING: nothing,
                               RUNNING: exits.stragglers_are_late,
                               SAVING: signals.save_is_late,
                               REACTING: ending.begin,
                               WINDING_DOWN: serving.drain_is_late,
                               ENDING: ending.give_up})
on(stages.BatchTimeUp,        {LIVE - SAVING: serving.end_for_late_batches,
                               SAVING: serving.blame_late_batches,
                               ENDING: nothing})
on(stages.StartupTimeUp,      {LIVE: startup.is_late, ENDING: nothing})
on(stages.ShutdownTimeUp,     {LIVE: ending.shutdown_is_late, ENDING: nothing})
on(stages.RealCauseTimeUp,    {LIVE: rollcall.call_roll, ENDING: nothing})
on(stages.RollCallTimeUp,     {LIVE: rollcall.close, ENDING: nothing})
on(stages.HintCallTimeUp,     {LIVE: exits.close_hint_call, ENDING: nothing})
on(stages.StillLeaving,       {LIVE: exits.say_who_is_leaving, ENDING: nothing})
on(stages.Stranded,           {SAVING: ending.begin, ALWAYS - SAVING: nothing})
on(stages.Stuck,              {LIVE: exits.end_for_departure, ENDING: nothing})
on(stages.AgreementTimeUp,    {LIVE: signals.agree, ENDING: nothing})
on(stages.Stalled,            {LIVE: watchdog.stalled, ENDING: nothing})
on(stages.DiagnosisTimeUp,    {LIVE: ending.begin, ENDING: nothing})
on(stages.Orphaned,           {LIVE: ending.begin, ENDING: nothing})
# fmt: on
