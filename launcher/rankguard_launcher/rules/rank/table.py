"""What every order and event does in every stage of a rank's supervisor.

If the hub is lost while the rank saves, the save goes on, to its end or to the checkpoint timeout.
Then the supervisor clears its rank and exits with the signal's code; a deputy also records it.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar

from rankguard_launcher.model import protocol as p
from rankguard_launcher.rules.rank import moves, stages
from rankguard_launcher.rules.rank.state import State
from rankguard_launcher.rules.table import Stages, Table, nothing

E = TypeVar("E", bound=p.Message)
Rule = Callable[[State, E], None]

TABLE = Table(stages.Stage)
CALLING, ADMITTED, RUNNING, SAVING, CLEARING, CLEARED, SAVING_ALONE, CLEARING_ALONE = TABLE.columns
WORKING = RUNNING | SAVING
LIVE = ADMITTED | WORKING
ENDING = CLEARING | CLEARED
LINKED = LIVE | ENDING
ALONE = SAVING_ALONE | CLEARING_ALONE
ALWAYS = CALLING | LINKED | ALONE


def from_hub(order: type[E], row: Mapping[Stages, Rule[E]]) -> None:
    TABLE.add(order, p.HUB, row)


def from_here(event: type[E], row: Mapping[Stages, Rule[E]]) -> None:
    TABLE.add(event, p.HERE, row)


# fmt: off
# The hub is lost
_LOST: dict[Stages, Rule[p.Message]] = {
                           CALLING: moves.give_up_joining,
                           LIVE: moves.save_or_clear_alone,
                           CLEARING: moves.go_on_clearing,
                           CLEARED: moves.leave_alone,
                           ALONE: nothing}
from_hub(p.HangUp, _LOST)
from_here(stages.Silence, _LOST)

# Orders
from_hub(p.Welcome,       {CALLING: moves.settle_in, ALWAYS - CALLING: nothing})
from_hub(p.Start,         {ADMITTED: moves.start, ALWAYS - ADMITTED: nothing})
from_hub(p.Beat,          {LINKED: moves.report, CALLING | ALONE: nothing})
from_hub(p.VerdictSoFar,  {ALWAYS: moves.note_verdict})
from_hub(p.Deliver,       {RUNNING: moves.begin_saving,
                           SAVING: moves.deliver_another,
                           CLEARING: moves.do,
                           ALWAYS - WORKING - CLEARING: moves.note_signal})
from_hub(p.Relay,         {LINKED: moves.relay, CALLING | ALONE: nothing})
from_hub(p.Freeze,        {LINKED: moves.freeze, CALLING | ALONE: nothing})
from_hub(p.StopAt,        {LINKED: moves.stop_at, CALLING | ALONE: nothing})
from_hub(p.Paused,        {LINKED: moves.suspend, CALLING | ALONE: nothing})
from_hub(p.Terminate,     {LIVE: moves.clear, ALWAYS - LIVE: nothing})
from_hub(p.Kill,          {LIVE | CLEARING: moves.clear, CALLING | CLEARED | ALONE: nothing})
from_hub(p.Exit,          {CALLING | CLEARED: moves.leave,
                           LIVE | CLEARING: moves.clear_and_leave,
                           ALONE: nothing})
from_hub(p.Again,         {CLEARED: moves.stay, ALWAYS - CLEARED: nothing})
for kind in p.Watch, p.StopServers:
    from_hub(kind,        {WORKING: moves.do, ALWAYS - WORKING: nothing})
for order in (p.Proceed, p.Phases, p.Release, p.RollCall, p.Survey,
              p.FailBatch, p.LoseWorld, p.Drain, p.Interrupt, p.Unyielding):
    from_hub(order,       {LINKED: moves.do, CALLING | ALONE: nothing})

# Signals to this rank's thin parent. Lost means that it was killed.
from_here(p.Signalled,    {CALLING: moves.keep,
                           LINKED: moves.report_signal,
                           SAVING_ALONE: moves.deliver_alone,
                           CLEARING_ALONE: moves.kill_if_insistent})
from_here(p.Lost,         {CALLING: moves.keep,
                           LIVE | CLEARING: moves.kill_with_parent,
                           CLEARED: moves.report,
                           ALONE: moves.kill_alone})
from_here(p.Noticed,      {CALLING: moves.keep, LINKED: moves.report, ALONE: nothing})
from_here(p.Paused,       {CALLING: moves.keep, LINKED: moves.suspend_all, ALONE: moves.suspend})
from_here(p.Relay,        {CALLING: nothing, LINKED | ALONE: moves.do})

# The rank's processes
from_here(p.Failed,       {LINKED: moves.report_failure, CALLING | ALONE: nothing})
from_here(p.Frozen,       {LINKED: moves.report_step, CALLING | ALONE: nothing})
from_here(p.Heeded,       {LINKED: moves.note_heeded, CALLING | ALONE: nothing})
from_here(p.Ended,        {LINKED: moves.report_end,
                           SAVING_ALONE: moves.end_save_if_over,
                           CALLING | CLEARING_ALONE: nothing})
from_here(p.Clean,        {CLEARING: moves.report_clean,
                           CLEARING_ALONE: moves.finish_alone,
                           ALWAYS - CLEARING - CLEARING_ALONE: nothing})
for event in (p.Dialled, p.Initialized, p.Ready, p.Failing, p.Concluded, p.Outlived,
              p.Waiting, p.Present, p.Connected, p.BatchFailed, p.BatchDrained, p.BatchSeen,
              p.Idle, p.Progress, p.Phases, p.Finishing, p.Snapshot,
              p.Grouped, p.Imported, p.Trouble, p.Cold, p.Interrupt, p.Unyielding, p.Held,
              p.Misfit):
    from_here(event,      {LINKED: moves.report, CALLING | ALONE: nothing})

# Deadlines; rank.py says when each passes
from_here(stages.SignalUnanswered, {RUNNING: moves.save_unbidden, ALWAYS - RUNNING: nothing})
from_here(stages.NoStepAgreed,     {ALWAYS - CALLING: moves.stop_at_any_step, CALLING: nothing})
from_here(stages.SaveTimeUp,       {SAVING_ALONE: moves.end_save, ALWAYS - SAVING_ALONE: nothing})
# fmt: on
