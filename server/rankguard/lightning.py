"""A callback for Lightning's Trainer. See docs/api.md."""

import os
import signal
import sys
from typing import TYPE_CHECKING, Any

from rankguard._process import steps
from rankguard._process.phases import phase
from rankguard._wire import job

if not TYPE_CHECKING and "lightning" not in sys.modules and "pytorch_lightning" in sys.modules:
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback

__all__ = ["SaveOnStop"]


class SaveOnStop(Callback):  # type: ignore[misc]
    """On a stop notice or TERM, all ranks save a checkpoint at one step, and `fit` returns.

    `path` defaults to stop.ckpt in the trainer's `default_root_dir`.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self._path, self._step = path, 0

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            steps.prepare()  # before Lightning adds its handlers, so that ours outlasts them

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._step = trainer.global_step
        steps.begin(self._step)
        if job.supervised:
            _drop_handlers_of(trainer._signal_connector)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        before, self._step = self._step, trainer.global_step
        if self._step == before:  # a checkpoint would lose the gradients that have accumulated
            steps.beat()
        elif steps.should_stop(self._step):
            path = self._path or os.path.join(trainer.default_root_dir, "stop.ckpt")
            with phase("save"):
                trainer.save_checkpoint(path)
            trainer.should_stop = True
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        steps.beat()

    on_test_batch_end = on_predict_batch_end = on_validation_batch_end


def _drop_handlers_of(connector: Any) -> None:
    """They call collectives wherever the signal finds each rank, which can deadlock with ours."""
    for signum in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        handlers = getattr(signal.getsignal(signum), "signal_handlers", [])
        handlers[:] = [h for h in handlers if getattr(h, "__self__", None) is not connector]
