"""A Hugging Face training that knows nothing of rankguard. It saves and stops after TERM.

With the argument "wait", it waits for that TERM at step 3, so every run saves the same weights.
"""

import os
import signal
import sys
import time
from pathlib import Path

os.environ.update(
    RANK=os.environ["SLURM_PROCID"],
    WORLD_SIZE=os.environ["SLURM_NTASKS"],
    LOCAL_RANK="0",
    LOCAL_WORLD_SIZE="1",
    MASTER_ADDR="node1",
    MASTER_PORT="29500",
)

import torch
import transformers

terms = []


class SaveOnTerm(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 3 and sys.argv[1:] == ["wait"]:
            Path(f"waiting.{args.process_index}").touch()
            while not terms:
                time.sleep(0.05)
            control.should_save = control.should_training_stop = True


signal.signal(signal.SIGTERM, lambda *_: terms.append(True))
transformers.set_seed(1)
config = transformers.GPT2Config(vocab_size=64, n_positions=8, n_embd=8, n_layer=1, n_head=1)
data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (256, 8))]
arguments = transformers.TrainingArguments("out", max_steps=6, use_cpu=True, ddp_backend="gloo")
model = transformers.GPT2LMHeadModel(config)
transformers.Trainer(model, arguments, train_dataset=data, callbacks=[SaveOnTerm()]).train()
torch.distributed.barrier()
torch.distributed.destroy_process_group()
