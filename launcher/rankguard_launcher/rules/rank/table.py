"""What every order and event does in every stage of a rank's supervisor.

If the hub is lost while the rank saves, the save goes on, to its end or to the checkpoint timeout.
Then the supervisor clears its rank and exits with the signal's code; a deputy also records it.
But if another attempt may start elsewhere, the rank ends at once, since both would write.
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
CONNECTING, ADMITTED, RUNNING, SAVING, CLEANING, CLEAN, SAVING_ALONE, CLEANING_ALONE = TABLE.columns
WORKING = RUNNING | SAVING
LIVE = ADMITTED | WORKING
ENDING = CLEANING | CLEAN
LINKED = LIVE | ENDING
ALONE = SAVING_ALONE | CLEANING_ALONE
ALWAYS = CONNECTING | LINKED | ALONE


def from_hub(order: type[E], row: Mapping[Stages, Rule[E]]) -> None:
    TABLE.add(order, p.HUB, row)


def from_here(event: type[E], row: Mapping[Stages, Rule[E]]) -> None:
    TABLE.add(event, p.HERE, row)


# fmt: off
# The hub is lost
_LOST: dict[Stages, Rule[p.Message]] = {
                           CONNECTING: moves.give_up_joining,
                           LIVE: moves.save_or_clean_alone,
                           CLEANING: moves.go_on_cleaning,
                           CLEAN: moves.leave_alone,
                           ALONE: nothing}
from_hub(p.HangUp, _LOST)
from_here(stages.Silence, _LOST)

# Orders
from_hub(p.Welcome,           {CONNECTING: moves.accept_welcome, ALWAYS - CONNECTING: nothing})
from_hub(p.Start,             {ADMITTED: moves.start, ALWAYS - ADMITTED: nothing})
from_hub(p.Ping,              {LINKED: moves.report, CONNECTING | ALONE: nothing})
from_hub(p.VerdictSoFar,      {ALWAYS: moves.note_verdict})
from_hub(p.PeerTimeout,       {ALWAYS: moves.note_peer_timeout})
from_hub(p.NoRestart,         {ALWAYS: moves.note_last_attempt})
from_hub(p.Deliver,           {RUNNING: moves.begin_saving,
                               SAVING: moves.deliver_another,
                               CLEANING: moves.do,
                               ALWAYS - WORKING - CLEANING: moves.note_signal})
from_hub(p.Relay,             {LINKED: moves.relay, CONNECTING | ALONE: nothing})
from_hub(p.FreezeStep,        {LINKED: moves.freeze, CONNECTING | ALONE: nothing})
from_hub(p.StopAt,            {LINKED: moves.stop_at, CONNECTING | ALONE: nothing})
from_hub(p.Paused,            {LINKED: moves.suspend, CONNECTING | ALONE: nothing})
from_hub(p.Terminate,         {LIVE: moves.clear, ALWAYS - LIVE: nothing})
from_hub(p.Kill,              {LIVE | CLEANING: moves.clear, CONNECTING | CLEAN | ALONE: nothing})
from_hub(p.Exit,              {CONNECTING | CLEAN: moves.leave,
                               LIVE | CLEANING: moves.clean_and_exit,
                               ALONE: nothing})
from_hub(p.RestartInPlace,    {CLEAN: moves.stay, ALWAYS - CLEAN: nothing})
for kind in p.Watch, p.StopServers:
    from_hub(kind,            {WORKING: moves.do, ALWAYS - WORKING: nothing})
for order in (p.Proceed, p.Phases, p.Release, p.RollCall, p.Survey,
              p.FailBatch, p.LoseWorld, p.Drain, p.Interrupt, p.InterruptIgnored):
    from_hub(order,           {LINKED: moves.do, CONNECTING | ALONE: nothing})

# Signals to this rank's thin parent. Lost means that it was killed.
from_here(p.Signalled,        {CONNECTING: moves.keep,
                               LINKED: moves.report_signal,
                               SAVING_ALONE: moves.deliver_alone,
                               CLEANING_ALONE: moves.kill_if_insistent})
from_here(p.Lost,             {CONNECTING: moves.keep,
                               LIVE | CLEANING: moves.kill_with_parent,
                               CLEAN: moves.report,
                               ALONE: moves.kill_alone})
from_here(p.Noticed,          {CONNECTING: moves.keep, LINKED: moves.report, ALONE: nothing})
from_here(p.Paused,           {CONNECTING: moves.keep,
                               LINKED: moves.suspend_all,
                               ALONE: moves.suspend})
from_here(p.Relay,            {CONNECTING: nothing, LINKED | ALONE: moves.do})

# The rank's processes
from_here(p.Failed,           {LINKED: moves.report_failure, CONNECTING | ALONE: nothing})
from_here(p.StepFrozen,       {LINKED: moves.report_step, CONNECTING | ALONE: nothing})
from_here(p.NoticeHeeded,     {LINKED: moves.note_heeded, CONNECTING | ALONE: nothing})
from_here(p.Ended,            {LINKED: moves.report_end,
                               SAVING_ALONE: moves.end_save_if_over,
                               CONNECTING | CLEANING_ALONE: nothing})
from_here(p.CleanedUp,        {CLEANING: moves.report_clean,
                               CLEANING_ALONE: moves.finish_alone,
                               ALWAYS - CLEANING - CLEANING_ALONE: nothing})
for event in (p.EnteredMpiInit, p.FinishedMpiInit, p.Ready, p.Failing, p.AbortedWithZero,
              p.WrapperWentOn, p.Waiting, p.RollCallAnswer, p.Connected, p.BatchFailed,
              p.BatchDrained, p.BatchSeen, p.Idle, p.Progress, p.Phases, p.NeedsTime, p.Snapshot,
              p.ProcessGroup, p.Imported, p.Warn, p.ColdStart, p.Interrupt, p.InterruptIgnored,
              p.WorldHeld, p.AdapterFailed, p.ServerRaised, p.LongAtBarrier, p.TimeInMpi,
              p.HardwareEvent, p.GpusAnswered):
    from_here(event,          {LINKED: moves.report, CONNECTING | ALONE: nothing})

# Deadlines; rank.py says when each passes
from_here(stages.SignalUnanswered, {RUNNING: moves.save_without_order, ALWAYS - RUNNING: nothing})
from_here(stages.NoStepAgreed, {ALWAYS - CONNECTING: moves.stop_at_any_step, CONNECTING: nothing})
from_here(stages.SaveTimeUp,  {SAVING_ALONE: moves.end_save, ALWAYS - SAVING_ALONE: nothing})
# fmt: on
