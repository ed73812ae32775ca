"""Serve a language model: each rank loads it once, and answers its share of every batch of prompts.

    rankguard -n 2 --serve --max-restarts 1 python serve.py prompts.txt answers.jsonl

Answers are appended as they come, so after a restart the task goes on where it was.
"""

import argparse
import json
import os
from pathlib import Path

import rankguard


def load(name):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    gpus = torch.cuda.device_count()
    device = f"cuda:{int(os.environ['LOCAL_RANK']) % gpus}" if gpus else "cpu"
    torch.set_num_threads(1)
    rankguard.state["tokenizer"] = AutoTokenizer.from_pretrained(name)
    rankguard.state["model"] = AutoModelForCausalLM.from_pretrained(name).to(device)


def answer(prompts):
    tokenizer, model = rankguard.state["tokenizer"], rankguard.state["model"]
    if rankguard.rank() >= len(prompts):
        return None
    inputs = tokenizer(prompts[rankguard.rank()], return_tensors="pt").to(model.device)
    output = model.generate(**inputs, max_new_tokens=12, pad_token_id=tokenizer.eos_token_id)
    return {"text": tokenizer.decode(output[0]), "rank": rankguard.rank(), "pid": os.getpid()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="one prompt a line")
    parser.add_argument("answers", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    options = parser.parse_args()

    prompts = [line for line in options.prompts.read_text().splitlines() if line.strip()]
    done = len(options.answers.read_text().splitlines()) if options.answers.exists() else 0
    with rankguard.connect() as world, options.answers.open("a") as answers:
        with rankguard.phase("load"):
            world.run(load, options.model)
        with rankguard.phase("serve"):
            for start in range(done, len(prompts), world.size):
                if rankguard.should_stop():
                    break
                results = filter(None, world.run(answer, prompts[start : start + world.size]))
                answers.write("".join(json.dumps(result) + "\n" for result in results))
                answers.flush()


if __name__ == "__main__":
    main()
