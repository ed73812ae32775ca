"""A callback for Hugging Face's Trainer. See docs/api.md."""

from typing import Any

from transformers import TrainerCallback

from rankguard._process import steps

__all__ = ["SaveOnStop"]


class SaveOnStop(TrainerCallback):  # type: ignore[misc]
    """On a stop notice or TERM, all ranks save a checkpoint at one step, and `train` returns."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        steps.prepare()
        steps.begin(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if steps.should_stop(state.global_step):
            control.should_save = control.should_training_stop = True
            # It could outlast the notice, and with save_strategy="best" it would veto the save.
            control.should_evaluate = False

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        steps.beat()

    on_prediction_step = on_substep_end
