"""Running the recipes of docs/frameworks.md as they stand."""

import re
import signal

from harness import AS_TYPED, ROOT, until

ENV = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}


def documented(title, language):
    section = (ROOT / "docs/frameworks.md").read_text().partition(f"# {title}\n")[2]
    return re.search(rf"```{language}\n(.*?)```", section, re.S)[1]


def start(box, title, **env):
    (box.dir / "train.py").write_text(documented(title, "python"))
    env = ENV | AS_TYPED | {"RANKGUARD_METRICS": "job.prom"} | env
    return box.spawn(documented("Frameworks", "bash").split(), env=env)


def saved_step(box, title):
    import numpy
    import torch

    match title:
        case "Lightning":
            return torch.load(box.dir / "stop.ckpt")["global_step"]
        case "Hugging Face Trainer":
            of_rank_1 = box.dir.glob("out/checkpoint-*/rng_state_1.pth")
            return max(int(path.parent.name.partition("-")[2]) for path in of_rank_1)
        case "accelerate":
            step = torch.load(box.dir / "step.pt")
            assert box.has(f"checkpoint-{step}/random_states_1.pkl")
            return step
    return numpy.load(box.dir / "stop.npz")["step"]


def stop_and_resume(box, title, **env):
    """Returns the record of the first run, which alone gets `env`."""
    job = start(box, title, **env)
    until(lambda: box.metric("step") or job.process.poll() is not None, "a step", patience=300)
    job.signal(signal.SIGTERM)
    record, step = job.finish().expect(143, "signal").record, box.metric("step")
    assert not record["later_causes"] and "Traceback" not in job.err, job.err
    assert saved_step(box, title) == step  # the highest that any rank has reached
    start(box, title, RANKGUARD_EXIT_EVERY_STEPS="1").finish(patience=300).expect(0, "notice")
    assert step < saved_step(box, title) <= step + 2
    return record
