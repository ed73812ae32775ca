"""A Hugging Face training that knows nothing of its launcher, and resumes as that library advises.

Its steps mostly wait, as on a GPU. Arguments: steps, seconds in a step, steps between saves.
"""

import hashlib
import os
import sys
import time

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

STEPS, PAUSE, BETWEEN_SAVES = int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])


class WaitAndLog(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        time.sleep(PAUSE)
        with open(f"steps.{args.process_index}", "a") as log:
            print(state.global_step, os.uname().nodename, os.getpid(), time.time(), file=log)


set_seed(1)
data = [{"input_ids": row, "labels": row} for row in torch.randint(64, (1200, 8))]
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=8, n_embd=8, n_layer=1, n_head=1))
arguments = TrainingArguments(
    "out",
    max_steps=STEPS,
    save_steps=BETWEEN_SAVES,
    save_total_limit=3,
    use_cpu=True,
    ddp_backend="gloo",
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[WaitAndLog()])
trainer.train(resume_from_checkpoint=get_last_checkpoint("out") if os.path.isdir("out") else None)
if trainer.is_world_process_zero():
    weights = b"".join(each.detach().numpy().tobytes() for each in model.parameters())
    with open("weights", "w") as file:
        file.write(hashlib.sha256(weights).hexdigest())
torch.distributed.barrier()
torch.distributed.destroy_process_group()
