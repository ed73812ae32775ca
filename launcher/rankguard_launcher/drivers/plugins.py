"""How optional features and observers plug into the hub and the agents.

Each has a folder under features/ or observe/, and a row below. The rows are the only place where
the core names them, and a job imports only those whose row it matches.

To add a tracker:

1. Write a subclass of HubPlugin in features/NAME/, as features/wandb/ does. It needs two methods.
   `prepare` creates the tracker's run. It puts what the ranks must know in `self.variables`, and
   what `end` must know in `self.note`. `end` gets that note, and writes the job's ending to the
   tracker. It is called only if there is a note, and may be called in another process.
2. Add its row to _OF_HUB, its field to model/settings.py, and its flag to
   commands/option_table.py. Then run scripts/settings-page.
3. If it must also see the runs that a program makes itself, write an adapter beside
   server/rankguard/_hook/_rankguard_wandb.py. List that in _rankguard_watch.py, and in
   commands/adapters.py for `doctor`.

A GPU health check that is a command needs no code: --probe runs it. Otherwise it is a RankPlugin,
with a row in _OF_RANK:

- One that only explains failures belongs in observe/, as observe/hardware/ does.
- One that may fail a host belongs in features/, as features/probe/ does. It starts its check in
  `started`, and stops it in `ending`. To fail the host, it sends protocol.Failed with the kind
  verdict.PROBE_FAILED. The hub then ends the attempt, and keeps the next one off that host.

A spare has no ranks, and so no plugins. To check spares too, call it from launch/host_check.py.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from rankguard_launcher.model.settings import OFF, Settings

_Rows = dict[str, Callable[[Settings], object]]  # each class, and which jobs have it

# fmt: off
_OF_HUB: _Rows = {
    "features.checkpoints.Checkpoints": lambda job: job.checkpoint_dir,
    "features.hold.Hold":             lambda job: job.hold,
    "features.metrics.Metrics":       lambda job: job.metrics,
    "features.mlflow.MLflow":         lambda job: job.mlflow,
    "features.wandb.Wandb":           lambda job: job.wandb,
    "observe.pace.SlowRanks":         lambda job: True,
    "observe.stranded.Stranded":      lambda job: not job.serve,
    "observe.mpi_trace.pace.MpiTimes": lambda job: job.trace_mpi,
}
_OF_RANK: _Rows = {
    "features.serving.Serving":       lambda job: job.serve,
    "features.each.TorchVariables":   lambda job: not job.is_passive,
    "features.each.MasterAddress":    lambda job: job.may_restart,
    "features.torchrun.Torchrun":     lambda job: job.torchrun,
    "observe.hardware.Hardware":      lambda job: True,
    "features.free_gpus.FreeGpus":    lambda job: job.may_restart or job.hold,
    "features.binding.Binding":       lambda job: job.bind,
    "features.warm.plugin.Warm":      lambda job: job.warm and job.max_restarts and not job.serve,
    "features.probe.Probe":           lambda job: job.probe and job.probe_interval < OFF,
    "observe.collectives.Collectives": lambda job: True,
    "observe.usage.Usage":            lambda job: True,
    "observe.progress.Progress":      lambda job: True,
    "observe.stacks.Stacks":          lambda job: True,
    "observe.hangs.Hangs":            lambda job: True,
    "observe.mpi_trace.MpiTrace":     lambda job: job.trace_mpi,
}
# fmt: on


def of_hub(settings: Settings, only_features: bool = False) -> dict[str, Any]:
    """The HubPlugin classes, by row. hub/plugin.py has the interface."""
    rows = (row for row in _OF_HUB if not (only_features and only_observes(row)))
    return {row: load(row) for row in rows if _OF_HUB[row](settings)}


def of_rank(settings: Settings) -> dict[str, Any]:
    """The RankPlugin classes, by row. agent/plugin.py has the interface."""
    return {row: load(row) for row, is_wanted in _OF_RANK.items() if is_wanted(settings)}


def load(row: str) -> Any:
    module, _, name = row.rpartition(".")
    return getattr(import_module(f"rankguard_launcher.{module}"), name)


def only_observes(row: str) -> bool:
    """An error in such a plugin costs a warning, and never the job."""
    return row.startswith("observe.")
