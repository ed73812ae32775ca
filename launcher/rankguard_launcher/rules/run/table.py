"""What every event does in every stage of a run.

A restart is Dismissing to Announcing. A signal then cancels it, and the job ends with the
verdict of the attempt that failed; a second TERM finds nothing more to do. Once the next attempt
has begun, signals are that attempt's: see job/table.py.
"""

from collections.abc import Callable
from typing import TypeVar

from rankguard_launcher.model import protocol as p
from rankguard_launcher.rules.job import table as job
from rankguard_launcher.rules.run import moves, muster, restarts, stages
from rankguard_launcher.rules.run.state import State
from rankguard_launcher.rules.table import Stages, Table, nothing

E = TypeVar("E", bound=p.Message)
Rule = Callable[[State, int, E], None]  # the run, the sender's rank, and the event

TABLE = Table(stages.Stage)
PREPARING, GATHERING, ATTEMPTING, DISMISSING, SWEEPING = TABLE.columns[:5]
VETTING, REGATHERING, PAUSING, ANNOUNCING, RECORDING, REQUEUEING = TABLE.columns[5:]
BETWEEN = VETTING | REGATHERING | PAUSING | ANNOUNCING
AFTER = DISMISSING | SWEEPING | BETWEEN | RECORDING | REQUEUEING
ALWAYS = PREPARING | GATHERING | ATTEMPTING | AFTER


def on(event: type[E], row: dict[Stages, Rule[E]]) -> None:
    TABLE.add(event, "", row)


# fmt: off
# Signals and notices. Lost from the hub itself means that its guard was killed.
for kind in p.Signalled, p.Lost:
    on(kind,              {PREPARING: moves.stop_preparing,
                           GATHERING: muster.stop_gathering,
                           ATTEMPTING: moves.stop_job,
                           DISMISSING: moves.stop_dismissing,
                           SWEEPING: moves.forbid_restart,
                           BETWEEN: restarts.cancel,
                           RECORDING: nothing,
                           REQUEUEING: moves.hurry})
on(p.Noticed,             {PREPARING | GATHERING | ATTEMPTING: moves.stop_job,
                           DISMISSING | SWEEPING: moves.forbid_restart,
                           BETWEEN: restarts.cancel,
                           RECORDING | REQUEUEING: nothing})
on(p.Paused,              {ALWAYS: moves.suspend})
on(stages.StopCommand,    {ALWAYS: moves.note_stop_command})
on(stages.Renew,          {ATTEMPTING: restarts.renew, ALWAYS - ATTEMPTING: nothing})
on(stages.TimeLeft,       {ALWAYS: moves.time_margin})

# From stage to stage
on(stages.Prepared,       {PREPARING: muster.gather_or_begin, ALWAYS - PREPARING: nothing})
on(p.Joined,              {ATTEMPTING: moves.admit, ALWAYS - ATTEMPTING: nothing})
on(stages.LauncherGone,   {ATTEMPTING: moves.note_launcher_gone,
                           DISMISSING: moves.sweep,
                           BETWEEN: restarts.lose_launcher,
                           ALWAYS - ATTEMPTING - DISMISSING - BETWEEN: nothing})
on(p.LauncherExited,      {ATTEMPTING: moves.to_job,
                           DISMISSING: moves.judge_launcher,
                           ALWAYS - ATTEMPTING - DISMISSING: nothing})
on(stages.OutputBlocked,  {DISMISSING: moves.wait_for_reader, ALWAYS - DISMISSING: nothing})
on(stages.LauncherWorks,  {DISMISSING: moves.wait_for_launcher, ALWAYS - DISMISSING: nothing})
on(stages.Swept,          {SWEEPING: restarts.restart_or_record, ALWAYS - SWEEPING: nothing})
on(stages.Vetted,         {VETTING: restarts.hear_check, ALWAYS - VETTING: nothing})
on(stages.Announced,      {ANNOUNCING: restarts.note_announced, ALWAYS - ANNOUNCING: nothing})
on(stages.Recorded,       {RECORDING: moves.requeue_or_finish, ALWAYS - RECORDING: nothing})
on(stages.RequeueSettled, {REQUEUEING: moves.finish, ALWAYS - REQUEUEING: nothing})
on(stages.StageTimeUp,    {PREPARING: muster.gather_or_begin,
                           GATHERING: muster.start_or_give_up,
                           DISMISSING: moves.launcher_is_late,
                           REGATHERING: restarts.go_on_with_those_present,
                           PAUSING: restarts.announce,
                           ANNOUNCING: restarts.restart,
                           ATTEMPTING | SWEEPING | VETTING | RECORDING | REQUEUEING: nothing})
on(stages.Tick,           {ALWAYS: nothing})

# Hosts that come by themselves
on(stages.Mustered,       {GATHERING: muster.count,
                           REGATHERING: muster.recount,
                           ALWAYS - GATHERING - REGATHERING: muster.note})
on(stages.Disagreed,      {PREPARING | GATHERING: muster.refuse, ATTEMPTING | AFTER: nothing})
on(stages.TimeToGrow,     {ATTEMPTING: muster.grow, ALWAYS - ATTEMPTING: nothing})

# All else is the attempt's own.
for other in {event for event, _ in job.TABLE.rows} - {event for event, _ in TABLE.rows}:
    TABLE.add(other, "",  {ATTEMPTING: moves.to_job, ALWAYS - ATTEMPTING: nothing})
# fmt: on
