"""--label, --log-dir, --show-ranks, and `rankguard logs`."""

import os
import pty
import re
import subprocess
from pathlib import Path

import pytest

from harness import FORMS, until

LOGS = ("--each", "--log-dir", "logs")


def kept(job, name, attempt=1):
    return (job.box.dir / "logs" / job.record["id"] / f"attempt-{attempt}" / name).read_bytes()


def piped(box, *argv, into="cat"):
    return box.call("bash", "-o", "pipefail", "-c", f'"$@" 2>&1 | {into}', "-", *argv)


@pytest.mark.parametrize("form", FORMS)
def test_each_ranks_streams_are_kept_byte_for_byte_and_shown_with_labels(mpi, form):
    source = """
        os.write(1, b"one \\xff\\0\\ntw"), time.sleep(0.2), os.write(1, b"o %d\\nend" % me())
        os.write(2, b"oops\\n")
        """
    job = mpi.run(source, *LOGS, "--label", form=form).expect(0)
    for rank in range(2):
        assert kept(job, f"rank-{rank}.out") == b"one \xff\0\ntwo %d\nend" % rank
        assert kept(job, f"rank-{rank}.err") == b"oops\n"
        lines = [line for line in job.out.split("\n") if line.startswith(f"[{rank}] ")]
        assert [line[4:] for line in lines] == ["one \ufffd\0", f"two {rank}", "end"]
    assert sorted(job.err.splitlines()) == ["[0] oops", "[1] oops"] and job.out.count("\n") == 6


@pytest.mark.parametrize("logs", [(), ("--log-dir", "logs")])
def test_lines_of_any_length_are_never_mixed_in_a_pipe(box, logs):
    source = """
        import random
        for number in range(300):
            line = str(me()).encode() * random.choice([1, 90, 5000, 200_000]) + b"\\n"
            stream = [sys.stdout, sys.stderr][number % 2].buffer
            stream.write(line[:7]), stream.flush(), stream.write(line[7:]), stream.flush()
        """
    job = piped(box, "rankguard", "-n4", "--each", "--label", *logs, "python", box.write(source))
    lines = job.expect(0).out.splitlines()
    assert len(lines) == 1200 and all(set(line[4:]) == {line[1]} for line in lines)


def test_a_bar_shows_at_once_and_another_ranks_line_does_not_run_into_it(box):
    source = """
        if me(): await_file("one"), print("news")
        else: os.write(1, b"\\r10%"), await_file("two"), os.write(1, b"\\r99%\\r\\n")
        """
    job = box.start(source, "--each", "--label")
    until(lambda: "10%" in job.out), (box.dir / "one").touch()
    until(lambda: "news" in job.out), (box.dir / "two").touch()
    shown = job.finish().expect(0)._files[0].read_bytes()
    assert shown == b"[0] \r[0] 10%\n[1] news\n[0] \r[0] 99%\r\n"


@pytest.mark.slow
def test_a_line_of_a_gibibyte_passes_in_bounded_memory(box):
    script = "head -c 1G /dev/zero; grep VmHWM /proc/$PPID/status >peak"
    flags = ("-n1", "--each", "--label", "--progress-pattern", "x")
    job = piped(box, "rankguard", *flags, "sh", "-c", script, into="wc -c").expect(0)
    assert int(job.out) == 2**30 + len("[0] \n")
    assert int((box.dir / "peak").read_text().split()[1]) < 100_000


def test_a_terminal_stays_a_terminal(box):
    ours, theirs = pty.openpty()
    source = "print(os.isatty(1), os.isatty(2))"
    box.start(source, *LOGS, "--label", n=1, stdout=theirs, stderr=theirs).finish().expect(0)
    assert os.read(ours, 99) == b"[0] True True\r\n"
    os.close(ours), os.close(theirs)


def test_a_reader_that_leaves_gives_the_rank_its_sigpipe(box):
    job = piped(box, "rankguard", "-n2", *LOGS, "--label", "yes", into="head -1")
    assert re.fullmatch(r"\[\d\] y\n", job.out) and job.record["exit_code"] == 141


def test_a_served_jobs_task_counts_as_rank_0(box):
    source = "print('task'); rankguard.connect().run(lambda: print('batch', me()))"
    job = box.run(source, "--label", "--log-dir", "logs").expect(0)
    assert sorted(job.out.splitlines()) == ["[0] batch 0", "[0] task", "[1] batch 1"]
    assert kept(job, "rank-1.out") == b"batch 1\n"


@pytest.mark.parametrize("ending", ["sys.exit(3)", "1 / 0", "os.kill(os.getpid(), 9)"])
def test_only_the_chosen_ranks_are_shown_and_the_last_lines_of_one_that_fails(box, ending):
    source = f"""
        print("words of", me()), mark(f"up{{me()}}"), await_file(*(f"up{{n}}" for n in range(5)))
        {ending} if me() == 1 else hang()
        """
    job = box.run(source, "--each", "--show-ranks", "0,3-4", n=5)
    assert sorted(job.out.splitlines()) == [f"words of {rank}" for rank in (0, 3, 4)]
    assert "words of 1" in job.err and "words of 2" not in job.err and job.code


def test_a_choice_that_shows_no_rank_is_pointed_out(box):
    job = box.run("print('words')", "--each", "--show-ranks", "2-3").expect(0)
    assert (job.out, job.said) == (
        "",
        ["rankguard: --show-ranks leaves out every rank: the last is 1"],
    )


def test_so_do_those_of_a_rank_that_stalls(box):
    source = "print('words of', me()); me() or rankguard.heartbeat(); hang()"
    flags = ("--each", "--show-ranks", "0", "--stall-timeout", "3")
    assert "words of 1" in box.run(source, *flags).expect(123, "stall", rank=1).err


@pytest.mark.root
def test_a_full_disk_costs_one_warning(box):
    script = 'mkdir logs && mount -t tmpfs -o size=64k none logs && exec "$@"'
    job = box.call("sh", "-c", script, "-", "rankguard", "-n3", *LOGS, "seq", "100000").expect(0)
    (warning,) = job.said
    assert "No space left on device" in warning and job.out.count("\n") == 300_000


def test_a_folder_that_cannot_be_made_costs_one_warning(box):
    (box.dir / "logs").touch()
    job = box.run("print('hi')", *LOGS).expect(0)
    assert len(job.said) == 1 and "Not a directory" in job.err and job.out == "hi\nhi\n"


def test_a_log_that_hangs_costs_one_warning(box):
    """A pipe with no reader stands in for the second attempt's file."""
    script = """
        test $RANKGUARD_ATTEMPT = 2 && exec seq 1000000
        mkdir -p logs/$RANKGUARD_JOB_ID/attempt-2 && cd $_ && mkfifo rank-0.out; exit 1
        """
    flags = (*LOGS, "--max-restarts", "1", "--stop-timeout", "8")
    job = box.run(None, *flags, n=1, command=["bash", "-c", script]).expect(0)
    assert job.err.count("does not answer") == 1 and job.out.count("\n") == 1_000_000


def test_logs_reads_every_attempt_or_one_rank(box):
    source = """
        attempt = os.environ["RANKGUARD_ATTEMPT"]
        print("try", attempt), os.write(2, b"unended"), mark(f"up{me()}.{attempt}")
        await_file(f"up0.{attempt}", f"up1.{attempt}"), sys.exit(attempt == "1")
        """
    job = box.run(source, *LOGS, "--max-restarts", "1").expect(0)
    assert kept(job, "rank-1.out", attempt=2) == b"try 2\n"
    everything = box.call("rankguard", "logs", job.record["id"])
    assert everything.out == "".join(
        f"[{rank}] try {attempt}\n[{rank}] unended\n" for attempt in (1, 2) for rank in (0, 1)
    )
    assert everything.said == ["rankguard: attempt 2"]
    assert box.call("rankguard", "logs", "--rank", "1").out == "try 1\nunendedtry 2\nunended"
    assert "has no rank 2" in box.call("rankguard", "logs", "--rank", "2").err


def test_logs_follows_until_the_job_ends(box):
    job = box.start("print('first'), await_file('go'), print('last')", *LOGS, n=1)
    until(lambda: "first" in job.out and box.records())
    follower = box.spawn(["rankguard", "logs", "--follow"])
    until(lambda: follower.out == "[0] first\n"), (box.dir / "go").touch()
    assert (follower.finish().code, follower.out) == (0, "[0] first\n[0] last\n")
    job.finish().expect(0)


def test_logs_gives_a_terminal_only_text(box):
    box.run("print('\\x1b]0;title\\x07')", *LOGS, n=1).expect(0)
    ours, theirs = pty.openpty()
    assert box.spawn(["rankguard", "logs"], stdout=theirs).finish().code == 0
    assert os.read(ours, 99) == b"[0] \\x1b]0;title\\x07\r\n"
    os.close(ours), os.close(theirs)


def test_logs_of_a_job_that_kept_none_says_how_to(box):
    box.run("", "--each").expect(0)
    job = box.call("rankguard", "logs")
    assert job.code == 1 and "without --log-dir" in job.err


@pytest.mark.parametrize("flags", [(), ("--each",), ("--state-dir", "elsewhere")])
def test_a_program_named_logs_runs_as_any_other(box, flags):
    Path(box.dir, box.write('#!/bin/sh\necho "mine $*"\n', "logs")).chmod(0o755)
    env = {"PATH": f"{box.env['PATH']}:{box.dir}"}
    job = box.call("rankguard", *flags, "logs", "--rank", "x", env=env, stdin=subprocess.DEVNULL)
    assert (job.code, job.out) == (0, "mine --rank x\n")
