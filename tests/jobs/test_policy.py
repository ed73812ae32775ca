"""Restarts inside a launcher, the restart policy, hooks, and the report of attempts."""

import json
import signal
from itertools import pairwise

import psutil
import pytest

from harness import mpirun, until
from rankguard_launcher.sinks.timeline import epoch_of

THIRD_WORKS = ["sh", "-c", "n=$RANK.$RANKGUARD_ATTEMPT; echo $n; test $n != 1.1 -a $n != 1.2"]
TELL = 'echo "$RANKGUARD_EXIT_CODE" >>{0}; cp "$RANKGUARD_RECORD" {0}.json'


def each(restarts, *flags):
    return "--each", "--max-restarts", str(restarts), *flags


def told(box, name):
    return (box.dir / name).read_text().split(), json.loads((box.dir / f"{name}.json").read_text())


def test_inside_a_launcher_the_supervisors_stay_and_keep_no_more_descriptors(mpi):
    script = """
        echo $RANK.$RANKGUARD_ATTEMPT; echo $PPID $(ls /proc/$PPID/fd | wc -l) >>seen$RANK
        echo $MASTER_PORT >>ports$RANK; touch up$RANK.$RANKGUARD_ATTEMPT
        until test -e up0.$RANKGUARD_ATTEMPT; do sleep 0.01; done
        test $RANK = 0 -o $RANKGUARD_ATTEMPT = 12
        """
    flags = each(11, "--label", "--log-dir", "logs")
    job = mpi.run(None, *flags, form="inside", command=["sh", "-c", script])
    assert job.code == 0, job.err
    assert [attempt["exit_code"] for attempt in job.record["attempts"]] == [1] * 11 + [0]
    parents, counts = zip(
        *map(str.split, (mpi.dir / "seen1").read_text().splitlines()), strict=True
    )
    assert len(set(parents)) == 1 and int(counts[-1]) < int(counts[1]) + 8
    assert (mpi.dir / "ports0").read_text() == (mpi.dir / "ports1").read_text()
    assert next(mpi.dir.glob("logs/*/attempt-7/rank-1.out")).read_text() == "1.7\n"


def test_there_a_program_that_uses_mpi_is_told_why_it_cannot(mpi):
    job = mpi.run("barrier(); sys.exit(me() and 5)", *each(2), form="inside").expect(
        5, "task-failed"
    )
    assert "no restart: the program uses MPI" in job.err and len(job.record["attempts"]) == 1


def test_and_a_later_attempt_may_still_use_mpi(mpi):
    source = "os.environ['RANKGUARD_ATTEMPT'] == '1' and sys.exit(3); barrier()"
    mpi.run(source, *each(1), form="inside").expect(0)


def test_the_port_is_none_that_the_kernel_or_another_job_would_give_away(box):
    source = """
        import socket
        port = int(os.environ["MASTER_PORT"])
        assert 20000 <= port < 29000 and f"@rankguard-port-{port}" in open("/proc/net/unix").read()
        socket.socket().bind(("", port))
        """
    box.run(source, "--each", n=1).expect(0)


def test_the_delay_doubles(box):
    job = box.run(None, *each(2, "--restart-delay", "0.5"), command=THIRD_WORKS).expect(0)
    pairs = pairwise(job.record["attempts"])
    waits = [epoch_of(after["started_at"]) - epoch_of(one["finished_at"]) for one, after in pairs]
    assert waits[0] > 0.49 and waits[1] > 0.99


@pytest.mark.parametrize("form", ["local", "inside"])
def test_term_during_the_delay_ends_the_job_with_its_failure(box, form):
    job = box.start(None, *each(2, "--restart-delay", "1h"), form=form, command=THIRD_WORKS)
    until(lambda: "waiting 60 min" in job.err)
    box.call("rankguard", "stop", "--now")
    assert len(job.finish().expect(1, "task-failed", rank=1).record["attempts"]) == 1


def test_a_code_can_be_final(box):
    job = box.run("sys.exit(70)", *each(3, "--no-restart-on", "2,64-78")).expect(70, "task-failed")
    assert len(job.record["attempts"]) == 1 and "70 is in --no-restart-on" in job.err


@pytest.mark.parametrize(
    ("first", "attempts"), [("print('loading')", 2), ("rankguard.heartbeat()", 5)]
)
def test_a_job_that_never_starts_is_given_up(box, first, attempts):
    job = box.run(f"{first}; 1 / 0", *each(4, "--max-failed-starts", "2"), n=1)
    assert len(job.expect(1, "task-failed").record["attempts"]) == attempts


def test_a_restart_keeps_the_launchers_own_logs(box):
    launcher = [*mpirun("mpich"), "-n", "2", "-outfile-pattern", "log.%r"]
    box.call("rankguard", *each(2), *launcher, *THIRD_WORKS).expect(0)
    assert [path.read_text() for path in sorted(box.dir.glob("log.1*"))] == [
        "1.1\n",
        "1.2\n",
        "1.3\n",
    ]


@pytest.mark.parametrize("form", ["local", "inside"])
def test_hooks_run_before_each_restart_and_once_at_the_end(box, form):
    hooks = "--on-restart", TELL.format("restart"), "--on-exit", TELL.format("exit")
    box.run(None, *each(2), *hooks, form=form, command=THIRD_WORKS).expect(0)
    codes, record = told(box, "restart")
    assert codes == ["1", "1"] and record["attempts"][1]["cause"] == record["cause"]
    codes, record = told(box, "exit")
    assert codes == ["0"] and record["status"] == "FINISHED"


def test_a_jobs_text_is_only_data_to_a_hook_which_has_a_record_even_if_none_is_kept(box):
    hook = TELL.format("exit") + '; printf %s "$RANKGUARD_SUMMARY" >summary'
    source = "raise ValueError('$(touch owned); `touch owned`')"
    assert box.run(source, "--each", "--state-dir", "off", "--on-exit", hook, n=1).code == 1
    assert "$(touch owned)" in (box.dir / "summary").read_text() and not box.has("owned")
    assert told(box, "exit")[1]["status"] == "FAILED"


@pytest.mark.parametrize(
    ("hook", "said"),
    [("echo no; exit 3", "failed with 3"), ("sleep 999 & sleep 999", "was ended after 1 s")],
)
def test_a_hook_that_fails_or_hangs_changes_nothing(box, hook, said):
    flags = each(2, "--on-restart", hook, "--on-exit", hook, "--hook-timeout", "1")
    job = box.run(None, *flags, command=THIRD_WORKS).expect(0)
    assert job.err.count(f"--on-restart {said}") == 2 and f"--on-exit {said}" in job.err


def test_term_ends_a_restarts_hook(box):
    flags = each(2, "--on-restart", "touch up; sleep 999", "--hook-timeout", "1h")
    job = box.start(None, *flags, command=THIRD_WORKS)
    until(lambda: box.has("up")), job.signal(signal.SIGTERM)
    job.finish().expect(1, "task-failed")


@pytest.mark.parametrize("victims", [[0], [1], [1, 0]], ids=["guard", "worker", "both"])
def test_on_exit_runs_once_though_the_process_in_front_is_killed(box, victims):
    job = box.start("mark(f'up{me()}'), hang()", "--each", "--on-exit", TELL.format("exit"))
    box.marked("up0"), box.marked("up1")
    ours = [guard := psutil.Process(job.process.pid), *guard.children()]
    guard.suspend() if len(victims) == 2 else None
    for victim in victims:
        ours[victim].kill()
    job.finish(linger=30)
    codes, record = told(box, "exit")
    assert codes == ["122"] and record["status"] == "FAILED"


def test_the_report_has_each_attempts_cost_and_counts_hosts(box):
    source = """
        for _ in range(10): rankguard.heartbeat(), time.sleep(0.1)
        sys.exit(os.environ["RANKGUARD_ATTEMPT"] != "3")
        """
    host = box.run(source, *each(2, "--restart-delay", "1"), n=1).expect(0).record["host"]
    box.run("sys.exit(1)", "--each", n=1)
    out = box.call("rankguard", "report", box.records()[0]["id"]).out
    lost = [float(line.split()[2]) for line in out.splitlines() if "time lost" in line]
    assert lost[0] > 1 and lost[1] > 2 and len(lost) == 2 and f"hosts: {host}" in out
    assert "\nprogress for " in out
    (row,) = json.loads(box.call("rankguard", "report", "--hosts", "--json").out)
    assert (row["host"], row["first_causes"], row["attempts"]) == (host, 3, 4)
    assert "3 task-failed" in box.call("rankguard", "report", "--hosts").out


def test_a_job_that_a_hook_or_probe_starts_inherits_no_hook_and_no_report(box):
    """Each would stop by itself at its third run."""
    inner = "echo $RANKGUARD_HOOK >>ran; test $(grep -c $RANKGUARD_HOOK ran) = 3 || rankguard true"
    config = f"on-exit = '{inner}'\nreport = 'r.json'\nprobe-interval = '1h'"
    env = {"RANKGUARD_CONFIG": box.write(config, "job.toml"), "RANKGUARD_SERVE": ""}
    env["RANKGUARD_PROBE"] = f"{inner}; touch probed"
    wait = ["sh", "-c", "until test -e probed; do sleep 0.05; done"]
    assert box.call("rankguard", *wait, env=env).code == 0
    assert (box.dir / "ran").read_text().split() == ["probe", "on-exit"]
    assert json.loads((box.dir / "r.json").read_text())["command"] == wait
