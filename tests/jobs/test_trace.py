"""Each job's trace: printed, bounded, pruned, and replayed through the rules."""

import json
import signal

import pytest
from replay import replay

from harness import ROOT
from rankguard_launcher.model import protocol as p
from rankguard_launcher.sinks import pruning, store, trace

BEATS = "for _ in range(60): rankguard.heartbeat(), time.sleep(0.05)\n"


def trace_of(box):
    (path,) = box.dir.glob("state/rankguard/jobs/*.trace")
    return trace.load(path)


@pytest.mark.parametrize(
    ("source", "flags", "code", "kind"),
    [
        ("rankguard.connect().run(me)", (), 0, None),
        ("rankguard.connect().run(lambda: 1 / me())", (), 1, "batch-failed"),
        ("barrier(), me() and sys.exit(7), barrier()", ("--each",), 7, "task-failed"),
        ("me() and os._exit(9), hang()", ("--each", "--max-restarts", "2"), 9, "task-failed"),
        (BEATS + "hang()", ("--each", "--stall-timeout", "5"), 123, "stall"),
        ("while not rankguard.should_stop(): pass", ("--each", "--exit-after", "1s"), 0, "notice"),
    ],
)
@pytest.mark.parametrize("form", ["local", "front"])
def test_a_real_jobs_trace_replays_to_the_same_orders_and_verdict(
    box, form, source, flags, code, kind
):
    box.run(source, *flags, form=form).expect(code, kind)
    run, differences = replay(document := trace_of(box))
    verdict = run.attempt.verdict()
    assert not differences and not document["omitted"] and len(document["first"]) < 200
    assert (verdict.code, next((cause.kind for cause in verdict.causes), None)) == (code, kind)


def test_a_replay_notices_rules_that_differ(box):
    box.run("sys.exit(3)", "--each", form="inside").expect(3, "task-failed")
    document = trace_of(box)
    assert not replay(document)[1]
    document["settings"]["serve"] = True
    assert replay(document)[1]


def test_report_prints_it_while_the_job_runs_and_after(box):
    job = box.start("mark('up'), hang()", "--each")
    box.marked("up")
    assert "from rank 1    Joined" in box.call("rankguard", "report", "--trace").out
    job.signal(signal.SIGTERM), job.finish()
    lines = box.call("rankguard", "report", "--trace").out.splitlines()
    assert any(line.endswith("from here      Signalled signum=15") for line in lines)
    assert json.loads(box.call("rankguard", "report", "--trace", "--json").out) == trace_of(box)


def test_users_text_stays_text(box):
    box.run("sys.exit('\\x1b[2J' + 'x' * 9999)", "--each")
    shown = box.call("rankguard", "report", "--trace").out
    assert "[2J" in shown and "\x1b" not in shown and "x" * 400 not in shown


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (None, "No such file"),
        ("{", "damaged"),
        ('{"format": 1}', "damaged"),
        ('{"format": 2}', "newer"),
    ],
)
def test_a_trace_that_cannot_be_read(box, text, said):
    box.run("", "--each", form="alone")
    (path,) = box.dir.glob("state/rankguard/jobs/*.trace")
    path.write_text(text) if text else path.unlink()
    job = box.call("rankguard", "report", "--trace")
    assert job.code == 1 and said in job.err and "Traceback" not in job.err


def test_format_1_opens():
    assert "Terminate" in "".join(trace.lines(trace.load(ROOT / "tests/fixtures/format-1.trace")))


def test_it_is_bounded_and_keeps_both_ends():
    kept = trace.Trace({})
    kept.add(0, [(rank, p.Ready()) for rank in range(100_000)], [])
    for number in range(10_000):
        kept.add(number, [(0, p.BatchFailed("1.1", "x" * 32_000, True))], [(p.HUB, p.Exit(number))])
    document = json.loads(text := kept.snapshot()())
    assert len(text) < 1 << 20 and document["omitted"] == 120_000 - 2 * trace.KEPT
    assert document["first"][0]["from"] == 0 and document["last"][-1]["fields"] == {"code": 9999}


def test_it_is_pruned_with_its_record(box, monkeypatch):
    old, _ = (box.run("", "--each", form="alone").record["id"] for _ in range(2))
    folder = box.dir / "state/rankguard/jobs"
    monkeypatch.setattr(store, "KEPT", 1)
    assert list(pruning.steps(folder.parent)) == [old]
    assert sorted(path.suffix for path in folder.iterdir()) == [".json", ".trace"]
    assert not list(folder.glob(f"{old}*"))
