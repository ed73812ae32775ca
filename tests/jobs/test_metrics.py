"""--metrics, as Prometheus's own parser reads it."""

import signal
import time

import psutil
import pytest

from harness import until


def state(samples):
    (name,) = [each.labels["state"] for each in samples["state"] if each.value]
    return name


def test_it_follows_a_job_through_a_restart_to_its_last_step(box):
    source = """
        if os.environ["RANKGUARD_ATTEMPT"] == "1":
            rankguard.should_stop(900), await_file("fail"), sys.exit(3)
        rankguard.should_stop(5 + me()), await_file("finish"), rankguard.should_stop(7)
        """
    job = box.start(source, "--each", "--metrics", "job.prom", "--max-restarts", "1")
    until(lambda: box.metric("step") == 900)
    assert (state(box.metrics()), box.metric("restarts_total")) == ("running", 0)
    assert box.metric("exit_code") is None
    (box.dir / "fail").touch()
    until(lambda: box.metric("step") == 6 and box.metric("progress_age_seconds") > 2)
    assert (state(box.metrics()), box.metric("restarts_total")) == ("running", 1)
    (box.dir / "finish").touch()
    job.finish().expect(0)
    assert (state(box.metrics()), box.metric("step"), box.metric("exit_code")) == ("finished", 7, 0)
    assert box.metric("progress_age_seconds") is None
    assert 0 <= time.time() - box.metric("updated_timestamp_seconds") < job.seconds
    assert [path.name for path in box.dir.glob("job.prom*")] == ["job.prom"]


def test_the_users_text_is_escaped(box):
    program = box.dir / 'a"b\\n}é c\nd \udc80'
    program.write_text('#!/bin/sh\nexec python task.py "$@"'), program.chmod(0o755)
    box.write("raise ValueError(sys.argv[1])")
    command = [f"./{program.name}", 'a"b\\n}é']
    job = box.run(None, "--each", "--metrics", "job.prom", form="alone", command=command)
    record, samples = job.expect(1, "task-failed").record, box.metrics()
    (about,), (ending,) = samples["job_info"], samples["exit_code"]
    assert about.labels["command"] == command[0][:-1] + r"\udc80"
    assert 'a"b\\n}é' in ending.labels["cause_message"] == record["cause"]["message"]
    assert (state(samples), ending.value, ending.labels["job_id"]) == ("failed", 1, record["id"])


@pytest.mark.parametrize("form", ["local", "inside"])
def test_it_ends_truly_though_the_hub_is_killed(box, form):
    source = "rankguard.should_stop(4), mark(f'up{me()}'), hang()"
    job = box.start(source, "--each", "--metrics", "job.prom", "--term-grace", "0.1", form=form)
    box.marked("up1"), until(lambda: box.metric("step") == 4)
    # Inside a launcher, the hub is a child of whichever thin parent came first.
    pids = (
        [job.process.pid] if form == "local" else [box.marked(f"up{r}")["parent"] for r in (0, 1)]
    )
    children = [child for pid in pids for child in psutil.Process(pid).children()]
    (hub,) = [child for child in children if "RANK" not in child.environ()]
    hub.send_signal(signal.SIGKILL)
    assert job.finish(linger=10).record["cause"]["kind"] == "node-lost"
    assert (state(box.metrics()), box.metric("step"), box.metric("exit_code")) == ("failed", 4, 122)


def test_a_file_that_cannot_be_written_costs_one_warning(box):
    job = box.run("", "--each", "--metrics", ".").expect(0)
    assert job.said == [f"rankguard: cannot write --metrics {box.dir}: it is not a file"]
