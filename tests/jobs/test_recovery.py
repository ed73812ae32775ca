"""--max-restarts, and the serving example that relies on it."""

import json
import os
import signal

import pytest

from harness import ROOT, until


@pytest.mark.parametrize("form", ["alone", "local", "front"])
def test_a_fresh_world_starts_only_once_the_old_one_is_gone(mpi, form):
    source = """
        import json
        attempt = rankguard.connect().run(lambda: int(os.environ["RANKGUARD_ATTEMPT"]))[0]
        if attempt > 1: assert not os.path.exists(f"/proc/{json.load(open('stray'))['pid']}")
        if attempt == 3: sys.exit()
        if not os.fork():
            os.setsid(), signal.signal(15, signal.SIG_IGN)
            mark("stray"), mark(f"s{attempt}"), hang()
        await_file(f"s{attempt}")
        rankguard.connect().run(lambda: os.kill(os.getpid(), 9))
        """
    job = mpi.run(source, "--max-restarts", "5", "--term-grace", "0.5", form=form).expect(0)
    assert [attempt["exit_code"] for attempt in job.record["attempts"]] == [137, 137, 0]


def test_restarts_run_out(box):
    job = box.run("sys.exit(6)", "--each", "--max-restarts", "2").expect(6, "task-failed")
    assert len(job.record["attempts"]) == 3


@pytest.mark.parametrize(
    ("source", "code", "kind"),
    [
        ("os.kill(os.getppid(), signal.SIGTERM); hang()", 143, "signal"),
        (
            "os.kill(os.getppid(), signal.SIGUSR1)\nwhile not rankguard.should_stop(): pass\n1 / 0",
            1,
            "task-failed",
        ),
        (None, 127, "setup-failed"),
    ],
)
def test_no_restart_after_a_signal_a_notice_or_a_set_up_error(box, source, code, kind):
    job = box.run(source, "--each", "--max-restarts", "2", command=None if source else ["missing"])
    assert len(job.expect(code, kind).record["attempts"]) == 1


def test_restarts_inside_a_launcher_are_refused(box):
    job = box.run("", "--max-restarts", "1", form="inside")
    assert job.code == 2 and "in front" in job.err


@pytest.mark.xdist_group("memory")
@pytest.mark.torch
@pytest.mark.long
def test_a_served_language_model_comes_back_after_a_kill(box):
    prompts = [f"Reason {number} to end a job is" for number in range(16)]
    (box.dir / "prompts").write_text("\n".join(prompts))
    answers = box.dir / "answers"
    command = ["python", ROOT / "scripts/examples/serve.py", "prompts", answers]
    job = box.start(None, "--max-restarts", "1", command=command)
    until(lambda: (answers.exists() and answers.read_text()) or job.process.poll(), "answers", 600)
    os.kill(json.loads(answers.read_text().splitlines()[1])["pid"], signal.SIGKILL)
    assert len(job.finish(patience=300).expect(0).record["attempts"]) == 2
    texts = [json.loads(line)["text"] for line in answers.read_text().splitlines()]
    assert all(text.startswith(p) and text != p for text, p in zip(texts, prompts, strict=True))
