"""What every event does in every stage of a run.

A restart is Dismissing to Announcing. A signal then cancels it, and the job ends with the
verdict of the attempt that failed; a second TERM finds nothing more to do. Once the next attempt
has begun, signals are that attempt's: see job/table.py.
"""

from collections.abc import Callable
from typing import TypeVar

from rankguard_launcher.model import protocol as p
from rankguard_launcher.rules.job import table as job
from rankguard_launcher.rules.run import moves, restarts, stages
from rankguard_launcher.rules.run.state import State
from rankguard_launcher.rules.table import Stages, Table, nothing

E = TypeVar("E", bound=p.Message)
Rule = Callable[[State, int, E], None]  # the run, the sender's rank, and the event

TABLE = Table(stages.Stage)
PREPARING, ATTEMPTING, DISMISSING, SWEEPING, VETTING, PAUSING, ANNOUNCING = TABLE.columns[:7]
RECORDING, REQUEUEING = TABLE.columns[7:]
BETWEEN = VETTING | PAUSING | ANNOUNCING
AFTER = DISMISSING | SWEEPING | BETWEEN | RECORDING | REQUEUEING
ALWAYS = PREPARING | ATTEMPTING | AFTER


def on(event: type[E], row: dict[Stages, Rule[E]]) -> None:
    TABLE.add(event, "", row)


# fmt: off
# Signals and notices. Lost from the hub itself means that its guard was killed.
for kind in p.Signalled, p.Lost:
    on(kind,              {PREPARING: moves.stop_preparing,
                           ATTEMPTING: moves.stop_job,
                           DISMISSING: moves.stop_dismissing,
                           SWEEPING: moves.forbid_restart,
                           BETWEEN: restarts.cancel,
                           RECORDING: nothing,
                           REQUEUEING: moves.hurry})
on(p.Noticed,             {PREPARING | ATTEMPTING: moves.stop_job,
                           DISMISSING | SWEEPING: moves.forbid_restart,
                           BETWEEN: restarts.cancel,
                           RECORDING | REQUEUEING: nothing})
on(p.Paused,              {ALWAYS: moves.suspend})
on(stages.StopCommand,    {ALWAYS: moves.note_stop_command})
on(stages.TimeLeft,       {ALWAYS: moves.time_margin})

# From stage to stage
on(stages.Prepared,       {PREPARING: moves.begin, ALWAYS - PREPARING: nothing})
on(p.Joined,              {ATTEMPTING: moves.admit, ALWAYS - ATTEMPTING: nothing})
on(stages.LauncherGone,   {ATTEMPTING: moves.note_launcher_gone,
                           DISMISSING: moves.sweep,
                           BETWEEN: restarts.lose_launcher,
                           ALWAYS - ATTEMPTING - DISMISSING - BETWEEN: nothing})
on(stages.OutputBlocked,  {DISMISSING: moves.wait_for_reader, ALWAYS - DISMISSING: nothing})
on(stages.Swept,          {SWEEPING: restarts.restart_or_record, ALWAYS - SWEEPING: nothing})
on(stages.Vetted,         {VETTING: restarts.hear_check, ALWAYS - VETTING: nothing})
on(stages.Announced,      {ANNOUNCING: restarts.restart, ALWAYS - ANNOUNCING: nothing})
on(stages.Recorded,       {RECORDING: moves.requeue_or_finish, ALWAYS - RECORDING: nothing})
on(stages.RequeueSettled, {REQUEUEING: moves.finish, ALWAYS - REQUEUEING: nothing})
on(stages.StageTimeUp,    {PREPARING: moves.begin,
                           DISMISSING: moves.launcher_is_late,
                           PAUSING: restarts.announce,
                           ALWAYS - PREPARING - DISMISSING - PAUSING: nothing})
on(stages.Tick,           {ALWAYS: nothing})

# All else is the attempt's own.
for other in {event for event, _ in job.TABLE.rows} - {event for event, _ in TABLE.rows}:
    TABLE.add(other, "",  {ATTEMPTING: moves.to_job, ALWAYS - ATTEMPTING: nothing})
# fmt: on
