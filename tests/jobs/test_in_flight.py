"""Work on its way out gets to finish, and a job with none waits for nothing."""

import signal
import socket
import subprocess
import time

import pytest

from harness import AS_TYPED, FORMS, LONG, until

SAVE = "lambda: (time.sleep(2.5), mark(f'saved{me()}'))"


@pytest.mark.parametrize("start", ["", "barrier()"])
@pytest.mark.parametrize("way", ["atexit.register({})", "threading.Thread(target={}).start()"])
def test_a_failing_ranks_exit_handlers_and_threads(box, start, way):
    source = f"""
        import atexit, threading
        {start}
        if me() == 1: {start or "hang()"}
        {way.format(SAVE)}, 1 / 0
        """
    box.run(source, "--each", "--term-grace", "0.2").expect(1, "task-failed", rank=0)
    assert box.has("saved0")


@pytest.mark.parametrize("ending", ["1 / 0", "pass"])
@pytest.mark.parametrize("wrapper", ["exec python task.py", "timeout 999 python task.py; exit $?"])
def test_exit_handlers_outlive_a_peers_failure(box, ending, wrapper):
    source = f"""
        import atexit
        if me() == 1: await_file("leaving"), os._exit(3)
        atexit.register(lambda: (mark("leaving"), subprocess.run("sleep 2; >saved", shell=True)))
        {ending}
        """
    box.write(source)
    job = box.run(None, "--each", "--term-grace", "0.2", command=["sh", "-c", wrapper])
    job.expect(1 if ending != "pass" and "exec" in wrapper else 3, "task-failed")
    assert box.has("saved")


@pytest.mark.parametrize(
    "script",
    [
        "exec > >(sleep 1; cat > log); echo hello",
        "exec > >(sleep 7; cat > log); echo hello",
        "exec > >(sort | (sleep 1; cat) > log); echo hello; exit 3",
        "(sleep 1; echo hello > log) &",
        "(while ((SECONDS < 7)); do :; done; echo hello > log) &",
        "python -c 'sum(range(10**7)); print(\"hello\")' > log &",
    ],
)
def test_a_filter_or_a_writer_that_outlives_the_command(box, script):
    job = box.run(None, "--each", "--term-grace", "0.2", n=1, command=["bash", "-c", script])
    assert (job.code, (box.dir / "log").read_text()) == (3 * ("exit" in script), "hello\n")


def test_the_filter_of_a_rank_that_we_end(box):
    script = """
        test $RANK = 1 && { until test -e up; do sleep 0.01; done; exit 3; }
        { echo hello; touch up; sleep 999; } | gzip | gunzip > log
        """
    box.run(None, "--each", *LONG, command=["bash", "-c", script]).expect(3, "task-failed")
    assert (box.dir / "log").read_text() == "hello\n"


@pytest.mark.parametrize(
    ("stray", "name"),
    [("sleep 9999", "sleep"), ("yes | sleep 9999", "yes"), ("mkfifo f; cat f", "cat")],
)
def test_an_idle_leftover_that_no_launcher_waits_for_is_ended_and_named(box, stray, name):
    command = ["bash", "-c", f"exec >/dev/null 2>&1; {stray} &"]
    (said,) = box.run(None, "--each", *LONG, n=1, command=command).expect(0).said
    assert "ended these processes, which the job had left running" in said and f"({name})" in said


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_a_leftover_that_holds_the_output_is_waited_for_as_mpiexec_would(box, form):
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = f"""
            import socket
            socket.create_connection({server.getsockname()}).recv(1), mark("uploaded")
            """
        command = ["sh", "-c", f"python {box.write(source)} &"]
        job = box.start(None, n=1, form=form, command=command, env=AS_TYPED)
        until(lambda: "has left pid" in job.err, "the word that we wait")
        time.sleep(3)
        server.accept()[0].close()
    assert "(python)" in job.finish().expect(0).said[0] and box.has("uploaded")


def test_a_leftover_that_holds_the_output_has_the_stop_timeout_after_each_sign_of_work(box):
    command = ["sh", "-c", "(for n in 1 2 3 4 5 6; do sleep 1; echo $n; done; sleep 9999) &"]
    job = box.run(None, "--each", "--stop-timeout", "4", n=1, command=command).expect(0)
    assert job.out.split() == list("123456") and "(sleep)" in job.said[-1]


@pytest.mark.parametrize(
    "script",
    [
        "(sleep 86400; rm result) &",
        "(trap '' TERM; sleep 86400; rm result) &",
        "(trap : TERM; sh -c 'sleep 86400; rm result'; rm result) &",
        "sleep 86400 | (cat; rm result) &",
        'python -c \'import os; os.system("sleep 86400"); os.remove("result")\' &',
    ],
)
def test_no_part_of_a_tree_that_we_end_runs_its_next_command(box, script):
    flags = "--each", "--term-grace", "1", "--stop-timeout", "4"
    box.run(None, *flags, form="alone", command=["sh", "-c", f"echo data > result; {script}"])
    assert box.has("result")


def test_what_a_failed_command_leaves_spinning_is_not_either(box):
    command = ["bash", "-c", "while :; do :; done & exit 3"]
    box.run(None, "--each", *LONG, n=1, command=command).expect(3, "task-failed")


@pytest.mark.parametrize("work", ["cat /dev/zero", "while :; do date >> monitor; sleep 0.1; done"])
def test_work_that_no_launcher_waits_for_is_cut_at_the_stop_timeout_and_fails_the_job(box, work):
    command = ["sh", "-c", f"exec > /dev/null 2>&1; {work} &"]
    job = box.run(None, "--each", "--stop-timeout", "4", n=1, command=command)
    assert "in the middle of its work" in job.expect(124, "deadline").record["cause"]["message"]


def test_term_ends_the_wait_for_a_leftover(box):
    job = box.start(None, "--each", *LONG, n=1, command=["sh", "-c", "sleep 9999 &"])
    until(lambda: "has left pid" in job.err, "the word that we wait")
    job.signal(signal.SIGTERM)
    job.finish().expect(143, "signal")


@pytest.mark.parametrize("form", FORMS)
def test_a_line_in_a_peers_buffer(box, form):
    source = "if me(): await_file('up'), os._exit(3)\nprint('a line'), mark('up'), hold_gil()"
    assert box.run(source, "--each", form=form).expect(3, "task-failed").out == "a line\n"


@pytest.mark.parametrize("stderr", [{}, {"stderr": subprocess.STDOUT}])
@pytest.mark.tools
def test_a_line_in_the_buffer_of_a_peer_in_c(box, stderr):
    source = r"""
        #include <stdio.h>
        #include <unistd.h>
        int main(void) { printf("a line\n"), fclose(fopen("up", "w")), pause(); }
        """
    subprocess.run(["gcc", box.write(source, "peer.c"), "-o", "peer"], check=True, cwd=box.dir)
    script = "test $RANK = 0 && exec ./peer; until test -e up; do sleep 0.01; done; exit 3"
    job = box.run(None, "--each", command=["sh", "-c", script], **stderr).expect(3, "task-failed")
    assert job.out.count("a line\n") == 1


@pytest.mark.tools
def test_the_line_of_a_peer_in_c_that_blocks_term_appears_once(box):
    source = r"""
        #include <signal.h>
        #include <stdio.h>
        int main(void) {
            sigset_t term;
            int which;
            sigemptyset(&term), sigaddset(&term, SIGTERM), sigprocmask(SIG_BLOCK, &term, 0);
            printf("a line\n"), fclose(fopen("up", "w")), sigwait(&term, &which);
        }
        """
    subprocess.run(["gcc", box.write(source, "peer.c"), "-o", "peer"], check=True, cwd=box.dir)
    script = "test $RANK = 0 && exec ./peer; until test -e up; do sleep 0.01; done; exit 3"
    job = box.run(None, "--each", command=["sh", "-c", script]).expect(3, "task-failed")
    assert job.out == "a line\n"


def test_a_busy_rank_that_reads_a_here_document_is_no_filter(box):
    script = """
        test $RANK = 1 && { until test -e up; do sleep 0.01; done; exit 3; }
        python - <<EOF
        open("up", "w").close()
        while True: pass
        EOF
        """
    box.run(None, "--each", *LONG, command=["bash", box.write(script, "run.sh")]).expect(
        3, "task-failed"
    )


@pytest.mark.parametrize(("form", "code"), [("alone", 0), ("local", 0), ("local", 3), ("front", 3)])
def test_standard_error_waits_for_a_slow_reader(box, form, code):
    source = f"if me() == 0: sys.stderr.write('@' * 150_000), sys.exit({code})"
    job = box.start(source, "--each", "--term-grace", "1", form=form, stderr=subprocess.PIPE)
    with job.process.stderr as stream:
        stream.peek(), time.sleep(9)
        text = stream.read()
    assert text.startswith(b"@" * 150_000) and (b"task-failed" in text) == bool(code)
    assert job.finish().code == code


def test_a_served_jobs_output_that_is_never_read_is_no_success(box):
    source = "sys.stderr.write('@' * 150_000)"
    job = box.start(source, "--label", "--stop-timeout", "1", form="alone", stderr=subprocess.PIPE)
    with job.process.stderr:
        job.finish().expect(124, "deadline")


@pytest.mark.parametrize("form", ["alone", *FORMS])
def test_a_healthy_jobs_reader_may_take_longer_than_the_stop_timeout(box, form):
    flags = "--each", "--label", "--stop-timeout", "1"
    job = box.start(None, *flags, n=1, form=form, command=["seq", "12000"], stdout=subprocess.PIPE)
    with job.process.stdout as stream:
        stream.peek(), time.sleep(9)
        assert len(stream.readlines()) == 12000
    job.finish().expect(0)


def test_pythons_resource_tracker_cleans_up_after_a_killed_rank(box):
    source = """
        from multiprocessing.shared_memory import SharedMemory
        if me(): await_file("up"), sys.exit(3)
        block = SharedMemory(create=True, size=4096)
        signal.signal(15, signal.SIG_IGN), mark("up"), hang()
        """
    job = box.run(source, "--each", "--term-grace", "0.5").expect(3, "task-failed")
    assert "leaked shared_memory" in job.err


def test_what_a_term_handler_starts_has_the_term_grace(box):
    script = """
        test $RANK = 1 && { until test -e up; do sleep 0.01; done; exit 3; }
        trap 'sleep 1 && touch saved; exit' TERM; touch up; while :; do sleep 0.01; done
        """
    box.run(None, "--each", *LONG, command=["bash", "-c", script]).expect(3, "task-failed")
    assert box.has("saved")
