"""--checkpoint-dir, and telling a start that fails from work that is done."""

import json
import os
import random
import shutil
import zipfile

import pytest

from rankguard_launcher.features.checkpoints import formats

# It resumes from the highest number, and the first attempt dies in its second save.
RESUMER = """
    import glob, zipfile
    os.makedirs("saves", exist_ok=True)
    steps = sorted(glob.glob("saves/*"))
    if steps: zipfile.ZipFile(steps[-1]), log(steps[-1]), sys.exit()
    for step in 1, 2:
        for _ in range(10): rankguard.heartbeat(), time.sleep(0.1)
        with zipfile.ZipFile(f"saves/{step}.pt", "w") as file: file.writestr("a/data.pkl", "x" * 99)
    os.truncate("saves/2.pt", 100), os.kill(os.getpid(), 9)
    """
STEPS = "for _ in range(5): rankguard.heartbeat(), time.sleep(0.1)\nsys.exit(3)"
REAL = """
    import lightning, safetensors.torch, torch, torch.distributed.checkpoint as dcp, transformers
    state = {"weights": torch.ones(999)}
    os.mkdir("saves"), torch.save(state, "saves/model.pt")
    safetensors.torch.save_file(state, "saves/model.safetensors")
    dcp.save(state, checkpoint_id="saves/sharded")
    class Module(lightning.LightningModule): pass
    trainer = lightning.Trainer(logger=False)
    trainer.strategy.connect(Module()), trainer.save_checkpoint("saves/last.ckpt")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8, n_positions=4)
    arguments = transformers.TrainingArguments(
        "saves/trainer", max_steps=2, save_steps=1, use_cpu=True
    )
    data = [{"input_ids": [1, 2], "labels": [1, 2]}] * 16
    model = transformers.GPT2LMHeadModel(config)
    transformers.Trainer(model, arguments, train_dataset=data).train()
    """


def flaws(folder):
    found = formats.search(str(folder), 0)
    return {os.path.relpath(one.path, folder) for one in found if one.flaw}


def run(box, source, *flags):
    return box.run(source, "--each", "--checkpoint-dir", "saves", *flags, n=1)


def test_a_torn_checkpoint_is_moved_aside_and_the_work_since_the_last_counts_as_lost(box):
    job = run(box, RESUMER, "--max-restarts", "1").expect(0)
    first = job.record["attempts"][0]
    (aside,) = first["moved_aside"]
    assert box.read("log0") == "saves/1.pt\n" and os.path.getsize(aside) == 100
    assert first["first_progress_at"] < first["saved_at"] < first["last_progress_at"]
    (box.dir / "without.json").write_text(json.dumps(job.record).replace("saved_at", "unknown"))
    reports = [box.call("rankguard", "report", *job).out for job in ([], ["without.json"])]
    lost = [float(report.split("time lost: ")[1].split()[0]) for report in reports]
    assert lost[0] > lost[1]


def test_what_is_not_this_jobs_or_not_known_stays(box):
    (box.dir / "saves/checkpoint-5").mkdir(parents=True)
    (box.dir / "saves/old.pt").touch(), os.utime(box.dir / "saves/old.pt", (1, 1))
    source = """
        for name in "own.pt", "own.safetensors", "checkpoint-5/random_states_0.pkl":
            with open(f"saves/{name}", "w") as file: file.write("a format of my own " * 9)
        with open("saves/data.npz", "wb") as file: file.write(b"PK\\3\\4" + bytes(99))
        os.path.lexists("saves/link.pt") or os.symlink("old.pt", "saves/link.pt")
        sys.exit(3)
        """
    run(box, source, "--max-restarts", "1").expect(3, "task-failed")
    assert len(list((box.dir / "saves").rglob("*"))) == 7


def test_attempts_that_make_no_new_checkpoint_are_failed_starts(box):
    (box.dir / "saves").mkdir()
    job = run(box, STEPS, "--max-restarts", "9", "--max-failed-starts", "2")
    assert len(job.expect(3, "task-failed").record["attempts"]) == 2
    assert "made no new checkpoint in" in job.err


def test_a_folder_that_is_missing_is_named_and_progress_counts_instead(box):
    job = run(box, STEPS, "--max-restarts", "1", "--max-failed-starts", "1").expect(
        3, "task-failed"
    )
    assert len(job.record["attempts"]) == 2 and "saves: No such file" in job.err


def test_an_old_file_of_a_known_format_does_not_hide_saves_of_another(box):
    (box.dir / "saves").mkdir()
    with zipfile.ZipFile(box.dir / "saves/pretrained.pt", "w") as file:
        file.writestr("a/data.pkl", "")
    os.utime(box.dir / "saves/pretrained.pt", (1, 1))
    source = f"open('saves/own.json', 'w').write('[]')\n{STEPS}"
    job = run(box, source, "--max-restarts", "1", "--max-failed-starts", "1")
    assert len(job.record["attempts"]) == 2


@pytest.mark.torch
def test_each_known_format_is_whole_as_written_and_torn_wherever_it_is_cut(box):
    box.call("python", box.write(REAL))
    saves, rng = box.dir / "saves", random.Random(0)
    assert len([one for one in formats.search(str(saves), 0) if one.is_known]) == 6
    assert not flaws(saves)
    last = "trainer/checkpoint-2"
    parts = ("model.safetensors", "optimizer.pt", "trainer_state.json")
    cases = {name: name for name in ("model.pt", "model.safetensors", "last.ckpt")}
    for name, checkpoint in (cases | {f"{last}/{part}": last for part in parts}).items():
        whole = (saves / name).read_bytes()
        for size in (0, len(whole) - 2, *(rng.randrange(100, len(whole) - 2) for _ in range(20))):
            (saves / name).write_bytes(whole[:size])
            assert flaws(saves) == {checkpoint}, (name, size)
        (saves / name).write_bytes(whole)
    (saves / "sharded/.metadata").rename(saves / "sharded/.metadata.tmp")
    (saves / last / "trainer_state.json").unlink()
    assert flaws(saves) == {"sharded", last}
    shutil.rmtree(saves / "trainer"), (saves / "trainer/checkpoint-1").mkdir(parents=True)
    assert flaws(saves) & {"trainer", "trainer/checkpoint-1"}


def test_a_folder_with_whole_checkpoints_keeps_them(tmp_path):
    (tmp_path / "run").mkdir(), (tmp_path / "run/2.pt").touch()
    with zipfile.ZipFile(tmp_path / "run/1.pt", "w") as file:
        file.writestr("1/data.pkl", "")
    assert flaws(tmp_path) == {"run/2.pt"}


@pytest.mark.torch
@pytest.mark.long
def test_collectives_that_only_set_the_job_up_are_no_progress(box):
    (box.dir / "task.py").write_text(
        "import time, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))\n"
        "time.sleep(2), dist.barrier(), time.sleep(0.5)\n"
        "raise EOFError\n"
    )
    flags = "--each", "--max-restarts", "4", "--max-failed-starts", "2"
    job = box.run(None, *flags, command=["python", "task.py"]).expect(1, "task-failed")
    assert [attempt["first_progress_at"] for attempt in job.record["attempts"]] == [None, None]


@pytest.mark.parametrize(("timeout", "is_progress"), [("auto", True), ("1h", False)])
def test_with_auto_a_file_that_grows_holds_the_stall_clock(box, timeout, is_progress):
    source = """
        with open("save", "wb", buffering=0) as file:
            for _ in range(30): file.write(bytes(1 << 18)), time.sleep(0.1)
        """
    box.run(source, "--each", "--stall-timeout", timeout, n=1).expect(0)
    trace = box.call("rankguard", "report", "--trace").out
    assert (" Progress" in trace) == is_progress, trace
