"""Servers, helpers, stray processes, and what the command is given."""

import contextlib
import json
import os
import pty
import select
import signal
import socket
import subprocess
import time

import psutil
import pytest

from harness import FORMS, LONG, PATIENCE, mpirun, until, venv
from rankguard._wire import net
from rankguard_launcher.sites import tickets

SERVERS = ("--leader", "sleep 1000", "--follower", "sleep 1000")
SERVE = "world = rankguard.connect(); world.run(lambda: mark(f'rank{me()}')); mark('task')\n"


@pytest.mark.parametrize("helper", ["true", "sleep 1000"])
@pytest.mark.parametrize(("status", "code", "kind"), [(0, 124, "deadline"), (7, 7, "task-failed")])
def test_a_server_or_helper_that_hangs_meets_the_one_deadline(box, helper, status, code, kind):
    flags = (*SERVERS, "--stop-helper", helper, "--stop-timeout", "1", "--term-grace", "1h")
    job = box.run(f"sys.exit({status})", *flags).expect(code, kind)
    assert job.seconds > 1 and job.record["seconds"]["shutdown"] > 0.95
    assert "the servers on ranks 0-1 had not stopped after 1 s" in job.err


@pytest.mark.parametrize(
    ("status", "code", "kind"), [(0, 23, "stop-failed"), (7, 7, "task-failed")]
)
def test_a_failed_stop_helper_is_reported_at_once(mpi, status, code, kind):
    flags = (*LONG, "--stop-helper", "sh -c 'exit 23'")
    assert "exited with 23" in mpi.run(f"sys.exit({status})", *flags).expect(code, kind).err


def test_a_starting_server_ends_at_once_though_a_native_thread_takes_its_term(box):
    """MPI_Init blocks signals for a moment whenever it makes a thread. This one stays there."""
    library = """
        native_threads(1)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        mark("starting"), time.sleep(999)
        """
    box.write(library, "mpi4py.py")
    env = {"PYTHONPATH": f"{box.dir}:{box.env['PYTHONPATH']}"}
    flags = (*LONG, "--stop-helper", "sh -c 'exit 23'")
    box.run("await_file('starting')", *flags, form="alone", env=env).expect(23, "stop-failed")


def test_a_notice_to_every_process_does_not_kill_the_stop_helper(box):
    helper = "os.kill(os.getpid(), 10), os.kill(os.getpid(), 12), mark('stop')"
    server = f"python {box.write('await_file(sys.argv[1])', 'server.py')} stop"
    flags = ("--leader", server, "--stop-helper", f"python {box.write(helper, 'helper.py')}")
    box.run("", *LONG, *flags, form="alone").expect(0)


def test_the_stop_helper_gives_up_when_nobody_listens(box):
    job = box.run("", *LONG, *SERVERS).expect(1, "stop-failed")
    assert "no server is listening" in job.err and job.seconds < 30


@pytest.mark.parametrize(("server", "task", "code"), [(9, 7, 7), (9, 0, 9), (0, 0, 1), (9, 1, 9)])
def test_a_server_that_exits_first_lets_the_task_finish(box, server, task, code):
    source = f"await_file('go'); mark('finished'); sys.exit({task})"
    job = box.start(source, *LONG, "--leader", f"sh -c 'exit {server}'", form="alone")
    until(lambda: box.records() and job.record["cause"], "the cause")
    (box.dir / "go").touch()
    job.finish().expect(code, "rank-died", rank=0)
    assert box.has("finished")


@pytest.mark.parametrize(
    ("fault", "code", "kind"),
    [("os._exit(9)", 9, "rank-died"), ("time.sleep(999)", 124, "deadline")],
)
def test_a_rank_that_never_reaches_mpi_init_is_named(mpi, fault, code, kind):
    (mpi.dir / "site").mkdir()
    hook = f"import os, time\nif os.environ.get('RANK') == '2': {fault}\n"
    (mpi.dir / "site/sitecustomize.py").write_text(hook)
    env = {"PYTHONPATH": f"{mpi.dir}/site:{mpi.env['PYTHONPATH']}"}
    job = mpi.run("rankguard.connect().run(me)", "--startup-timeout", "8", n=3, env=env)
    job.expect(code, kind, rank=2)


@pytest.mark.parametrize(
    ("rank", "said"),
    [(0, "could not reach the rankguard of rank 0"), (1, "rank 1 did not connect")],
)
@pytest.mark.slow
def test_mpirun_does_not_wait_for_a_rank_that_never_joins(mpi, rank, said):
    script = f'test $PMI_RANK$OMPI_COMM_WORLD_RANK = {rank} && exec sleep 999; exec "$@"'
    launch = [*mpirun(mpi.build), "-n", "3", "sh", "-c", script, "sh"]
    job = mpi.spawn([*launch, "rankguard", "--startup-timeout", "8", "true"]).finish(linger=10)
    assert job.code == 124 and said in job.err
    if rank:  # without rank 0, nobody writes a record
        job.expect(124, "deadline", rank=rank)


@pytest.mark.parametrize("form", FORMS)
def test_whatever_the_task_leaves_is_ended_and_bystanders_are_not(mpi, form):
    source = """
        def stray(name, prepare):
            if not os.fork():
                prepare(), mark(name), hang()
            await_file(name)
        stray("session", os.setsid)
        stray("daemon", lambda: (os.setsid(), os.fork() and os._exit(0)))
        stray("deaf", lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN))
        stray("stopped", lambda: (mark("stopped"), os.kill(os.getpid(), signal.SIGSTOP)))
        sys.exit(5)
        """
    with subprocess.Popen(["sleep", "1000"]) as bystander:
        try:
            mpi.run(source, "--term-grace", "0.5", form=form).expect(5, "task-failed")
            assert bystander.poll() is None
        finally:
            bystander.kill()


@pytest.mark.parametrize("form", ["local", "inside"])
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("victim", ["parent", "agent"])
def test_killing_a_parent_or_an_agent_leaves_nothing_and_fails_the_job(mpi, form, rank, victim):
    source = SERVE + "world.run(lambda: subprocess.Popen(['setsid', 'sleep', '999']) and 0)\n"
    job = mpi.start(source + "mark('strays'); hang()", "--term-grace", "2", form=form)
    mpi.marked("strays")
    os.kill(mpi.marked(f"rank{rank}")[victim], signal.SIGKILL)
    job.finish(linger=10)
    assert job.code != 0 and job.record["status"] == "FAILED"
    if form == "local":
        job.expect(122, "node-lost", rank=rank if victim == "parent" else 0)


@pytest.mark.parametrize("victim", ["guard", "worker"])
@pytest.mark.parametrize("form", ["local", "alone"])
def test_killing_the_process_that_was_started_leaves_nothing_and_a_true_record(box, form, victim):
    job = box.start(SERVE + "with rankguard.phase('train'): mark('in'), hang()", form=form)
    box.marked("in")
    until(lambda: job.record["phases"], "the phase")
    guard = psutil.Process(job.process.pid)
    (guard if victim == "guard" else guard.children()[0]).kill()
    record = job.finish(linger=10).record
    assert (record["status"], record["exit_code"]) == ("FAILED", 122) and job.code in (122, -9)
    assert record["finished_at"] and record["phases"][0]["finished_at"]


@pytest.mark.parametrize("word", ["task.py", "bin/rankguard"])
def test_killing_all_that_bear_the_commands_name_leaves_nothing_and_a_true_record(mpi, word):
    source = "barrier(), subprocess.Popen(['setsid', 'sleep', '999']), mark(f'up{me()}'), hang()"
    job = mpi.start(source, "--each")
    mpi.marked("up0"), mpi.marked("up1")
    named = [each for each in job.survivors() if word in " ".join(each.cmdline())]
    for signum in signal.SIGSTOP, signal.SIGKILL:
        for process in named:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signum)
    assert job.finish(linger=30).record["status"] == "FAILED"


def test_our_own_mpiexec_can_be_told_to_bind(box):
    command, env = ["grep", "Cpus_allowed_list", "/proc/self/status"], {"HYDRA_BINDING": "hwthread"}
    bare = box.call(*mpirun("mpich"), "-n", "2", *command, env=env)
    ours = box.run(None, "--each", command=command, env=env).expect(0)
    assert sorted(ours.out.splitlines()) == sorted(bare.out.splitlines()) != []


@pytest.mark.root
def test_a_shells_idle_timeout_does_not_end_the_job(box):
    script = "mount --bind /bin/bash /bin/sh && TMOUT=1 exec rankguard -n 2 --each sleep 4"
    box.call("unshare", "--mount", "bash", "-c", script).expect(0)


def test_killing_parent_and_agent_together_still_ends_the_command(box):
    job = box.start(
        "subprocess.Popen(['sleep', '999']); mark('up'); hang()", "--each", form="alone"
    )
    pids = box.marked("up")
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for name in ("parent", "agent"):
            os.kill(pids[name], signum)
    assert job.finish(linger=10).code == -9


@pytest.mark.parametrize("form", ["local", "inside"])
@pytest.mark.parametrize("each", [(), ("--each",)])
def test_a_job_within_a_job_has_its_own_ranks_code_and_record(mpi, form, each):
    mpi.write("print(rankguard.connect().run(rankguard.size)); sys.exit(4)", "inner.py")
    source = """
        for flags, ranks in ((["-n", "3"], [3, 3, 3]), ([], [1])) if me() == 0 else ():
            inner = subprocess.run(["rankguard", *flags, "python", "inner.py"], stdout=-1)
            assert (inner.returncode, eval(inner.stdout)) == (4, ranks), inner
            assert '"RUNNING"' in open("outer.json").read()
        """
    env = {"RANKGUARD_REPORT": "outer.json"}
    job = mpi.run(source, *each, form=form, env=env)
    assert job.code == 0, job.err
    assert [record["exit_code"] for record in mpi.records()] == [0, 4, 4]


@pytest.mark.parametrize("inner", [["-n", "2"], ["mpirun", "-n", "2"]])
def test_starting_ranks_from_ranks_is_refused(box, inner):
    job = box.call(*mpirun("mpich"), "-n", "2", "rankguard", *inner, "true")
    assert job.code == 2 and "one of 2 ranks already" in job.err


@pytest.mark.parametrize("form", ["alone", *FORMS])
def test_arguments_arrive_byte_for_byte(box, form):
    words = ['{"a": [1, 2]}', "two words", "*", "a\nb", "", "--help", "--", "-n", "$HOME", "\udcff"]
    words += [":"] if form != "inside" else []  # there it is mpirun's own
    script = box.write("import json; print(json.dumps(sys.argv[1:]))")
    job = box.run(None, form=form, command=["python", script, *words])
    assert json.loads(job.expect(0).out) == words


@pytest.mark.parametrize("form", ["alone", *FORMS])
@pytest.mark.parametrize("each", [(), ("--each",)])
def test_piped_input_reaches_the_task(mpi, form, each):
    # Open MPI 5's mpirun never passes the end of input on, even to a bare `cat`.
    read = "readline" if mpi.build == "openmpi" and form in ("inside", "front") else "read"
    source = f"me() or print(sys.stdin.{read}(), end='')"
    job = mpi.start(source, *each, form=form, stdin=subprocess.PIPE)
    job.process.stdin.write(b"a line\n")
    job.process.stdin.close()
    assert job.finish().expect(0).out == "a line\n"


def test_megabytes_of_input_wait_for_a_slow_reader(box):
    (box.dir / "input").write_bytes(bytes(8 << 20))
    with open(box.dir / "input") as data:
        job = box.run("time.sleep(1); print(len(sys.stdin.read()))", stdin=data)
    assert job.expect(0).out == f"{8 << 20}\n"


@pytest.mark.parametrize("flags", ["", "-n 2", "mpirun -n 2"])
@pytest.mark.parametrize(("ending", "got"), [("", "'typed\\n'"), ("& wait", "''")])
def test_a_terminal_gives_input_in_the_foreground_and_none_in_the_background(
    box, flags, ending, got
):
    script = box.write("print(repr(sys.stdin.readline()))")
    master, terminal = pty.openpty()
    shell = f"exec 2<&0; set -m; rankguard {flags} python {script} {ending}\ntrue"
    job = box.spawn(
        ["setsid", "--ctty", "bash", "-c", shell], stdin=terminal, start_new_session=False
    )
    os.write(master, b"typed\n")
    assert job.finish().expect(0).out == f"{got}\n"
    os.close(master), os.close(terminal)


@pytest.mark.slow
def test_twenty_jobs_at_once_under_a_long_tmpdir_do_not_cross(box):
    folder = box.dir / ("t" * (199 - len(str(box.dir))))
    folder.mkdir()
    script = box.write("print(rankguard.connect().run(str, sys.argv[1]))")
    options = {"env": {"TMPDIR": str(folder)}}
    jobs = [
        box.start(None, form=FORMS[n % 3], command=["python", script, str(n)], **options)
        for n in range(20)
    ]
    results = [(job.finish(patience=300).code, job.out) for job in jobs]
    assert results == [(0, f"['{n}', '{n}']\n") for n in range(20)]


def test_files_in_the_working_folder_do_not_hide_ours(box):
    for name in ("server", "launcher", "socket", "json", "zmq"):
        (box.dir / f"{name}.py").write_text("raise SystemExit(99)")
    (box.dir / "job").mkdir()
    script = box.write("assert rankguard.connect().run(me) == [0, 1]", "job/task.py")
    box.run(None, command=["python", script]).expect(0)


def test_stale_slurm_variables_do_not_outrank_mpirun(mpi):
    env = {"SLURM_PROCID": "0", "SLURM_NTASKS": "1"}
    job = mpi.run("print(rankguard.connect().run(me))", n=4, form="inside", env=env)
    assert job.expect(0).out == "[0, 1, 2, 3]\n"


@pytest.mark.parametrize("form", ["local", "inside"])
def test_the_task_keeps_its_tuning_and_has_a_world_of_its_own(mpi, form):
    source = """
        from mpi4py import MPI
        assert MPI.COMM_WORLD.size == 1 and rankguard.connect().run(rankguard.size) == [2, 2]
        assert os.environ["UCX_LOG_LEVEL"] == "error" and os.environ["SLURM_JOB_ID"] == "77"
        assert not {"RANK", "WORLD_SIZE", "MASTER_PORT"} & os.environ.keys()
        """
    variables = ["env", "UCX_LOG_LEVEL=error", "SLURM_JOB_ID=77"]  # past mpirun, which would obey
    argv = mpi.argv(form, 2, ())
    at = argv.index("rankguard")
    mpi.call(*argv[:at], *variables, *argv[at:], "python", mpi.write(source)).expect(0)


def test_the_library_finds_its_own_mpiexec_without_an_activated_venv(mpi):
    script = mpi.write("print(rankguard.connect().run(me))")
    argv = [venv(mpi.build) / "rankguard", "-n", "3", venv(mpi.build) / "python", script]
    assert mpi.call(*argv, env={"PATH": "/usr/bin:/bin"}).expect(0).out == "[0, 1, 2]\n"


def test_our_own_mpiexec_does_not_change_which_python_runs(mpi):
    job = mpi.run(None, "--each", n=1, command=["sh", "-c", "echo $PATH"])
    assert job.expect(0).out == mpi.env["PATH"] + "\n"


@pytest.mark.parametrize("form", ["alone", "local"])
def test_a_missing_mpi_library_gives_the_install_command(box, form):
    job = box.run("hang()", form=form, env={"MPI4PY_LIBMPI": "/nowhere/libmpi.so"})
    assert job.code == 125 and "pip install mpich" in job.err and "Traceback" not in job.err


@pytest.mark.tools
def test_another_librarys_mpirun_is_named_as_the_problem(box):
    job = box.call(*mpirun("openmpi"), "-n", "2", "rankguard", "python", box.write("hang()"))
    assert "does not belong to MPICH" in job.expect(125, "setup-failed").err


@pytest.mark.parametrize("form", ["alone", *FORMS])
@pytest.mark.parametrize(("command", "code"), [("no-such-program", 127), ("./task.py", 126)])
def test_a_command_that_cannot_run(box, form, command, code):
    box.write("")
    assert command in box.run(None, form=form, command=[command]).expect(code, "setup-failed").err


def test_strangers_and_garbage_change_nothing(box):
    job = box.start(SERVE + "await_file('go'); print(world.run(me))")
    box.marked("task")
    ours = [c for p in job.survivors() if "python" in p.name() or p.name() == "rankguard"
            for c in p.net_connections("all")]  # fmt: skip
    names = {c.laddr for c in ours if c.family == socket.AF_UNIX and c.laddr.startswith("@rankg")}
    with open("/proc/net/unix") as table:
        names &= {line.split()[-1] for line in table if line.split()[3] == "00010000"}  # listening
    (ticket,) = (box.dir / "state/rankguard/jobs").glob("*.ticket")
    targets = [(socket.AF_UNIX, "\0" + name[1:]) for name in names]
    targets.append(
        (socket.AF_INET, ("127.0.0.1", json.loads(ticket.read_text())["address"]["port"]))
    )
    assert len(targets) >= 4
    wrong_token = b'["00000000000000000000000000000000", "term"]\nsigterm'
    for family, address in targets:
        for data in (
            os.urandom(48) + b'["Signalled", 15]\n',
            wrong_token,
            b"[" * 5000,
            bytes(1 << 22),
        ):
            with socket.socket(family) as sock:
                sock.settimeout(30)
                sock.connect(address)
                with pytest.raises((ConnectionError, EOFError)):  # it is hung up on
                    sock.sendall(data)
                    while sock.recv(100):
                        pass
                    raise EOFError
    (box.dir / "go").touch()
    assert (job.finish().expect(0).out, job.err) == ("[0, 1]\n", "")


@pytest.mark.parametrize("build", ["openmpi", "mpich"])
@pytest.mark.tools
def test_ranks_keep_their_cores_and_the_task_is_not_squeezed(box, build):
    box.build = build
    cores = len(os.sched_getaffinity(0))
    source = """
        count = lambda: len(os.sched_getaffinity(0))
        print(count(), max(rankguard.connect().run(count)))
        """
    binding = "hwthread" if build == "mpich" else "hwthread:overload-allowed"
    argv = [*mpirun(build)[:2], "--bind-to", binding, "-n", "2", "rankguard", "python"]
    assert box.call(*argv, box.write(source)).expect(0).out == f"{cores} 1\n"


def test_children_start_with_the_callers_ignored_signals_and_limits(box):
    script = "trap '' CHLD INT; ulimit -Sn 333; exec rankguard --each sh -c \"$0\""
    inner = "ulimit -n; grep -E '^Sig(Blk|Ign)' /proc/self/status | cut -f2; exit 3"
    job = box.call("bash", "-c", script, inner).expect(3, "task-failed")
    limit, *masks = job.out.split()
    blocked, ignored = (int(mask, 16) & 0x7FFFFFFF for mask in masks)
    assert (limit, blocked, ignored) == ("333", 0, 1 << signal.SIGINT - 1)


def test_a_pmix_server_gets_to_answer_the_greeting_of_a_client_that_has_left(box):
    source = """
        import socket
        relay = ("127.0.0.1", int(os.environ["PMIX_SERVER_URI4"].rpartition(":")[2]))
        with socket.create_connection(relay) as first:
            first.sendall(b"a")
        second = socket.create_connection(relay)
        second.sendall(b"b"), second.recv(1), mark("answered"), await_file("go")
        """
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        uri = f"job.0;tcp4://127.0.0.1:{server.getsockname()[1]}"
        env = {"PMIX_RANK": "0", "PMIX_SERVER_URI4": uri}
        job = box.start(source, "--each", form="alone", env=env)
        with server.accept()[0] as first, server.accept()[0] as second:
            assert first.recv(1) + second.recv(1) == b"ab"
            second.sendall(b"!"), box.marked("answered")  # by now the relay has seen the first go
            assert not select.select([first], [], [], 0)[0]
            first.sendall(b"!"), first.settimeout(PATIENCE)
            assert first.recv(1) == b""
            (box.dir / "go").touch()
            job.finish().expect(0)


def test_a_launcher_that_fails_to_start_the_ranks(box):
    job = box.call("rankguard", "mpirun", "-no-such-option", "--", "true")
    assert "before all ranks began" in job.expect(125, "setup-failed").err


def test_an_unwritable_state_folder_stops_only_ranks_that_need_it(box):
    flags = ("--each", "--state-dir", "/dev/null/state")
    inside = box.run("", *flags, form="inside")
    assert inside.code == 125 and "--state-dir" in inside.err
    front = box.run("", *flags, form="front")
    assert front.code == 0 and len(front.said) == 1 and "cannot write" in front.said[0]


@pytest.mark.parametrize("state", ["/dev/null/state", "off"])
@pytest.mark.parametrize("late", [0, 1])
def test_a_rank_that_refuses_early_does_not_get_a_later_one_killed(box, late, state):
    script = f"""
        while test $PMI_RANK = {late} && ! test -e refused; do sleep 0.01; done
        "$@"; code=$?; touch refused; exit $code
        """
    launch = [*mpirun("mpich"), "-n", "2", "sh", "-c", script, "sh"]
    job = box.spawn([*launch, "rankguard", "--state-dir", state, "true"]).finish()
    assert job.code == 125 and job.err.count("--state-dir") == 2


def test_a_reader_of_stderr_that_never_reads_does_not_keep_the_job_alive(box):
    source = "os.write(2, bytes(1 << 26))"
    flags = ("--each", "--stall-timeout", "1")
    job = box.start(source, *flags, form="alone", stderr=subprocess.PIPE)
    job.finish().expect(123, "stall")
    job.process.stderr.close()


@pytest.mark.parametrize("form", ["alone", "local"])
@pytest.mark.parametrize(("stream", "fd"), [("stdout", 1), ("stderr", 2)])
def test_a_closed_output_gives_the_writer_its_sigpipe(mpi, form, stream, fd):
    command = ["sh", "-c", f"while sleep 0.01; do echo more >&{fd}; done"]
    job = mpi.start("", "--each", form=form, command=command, **{stream: subprocess.PIPE})
    getattr(job.process, stream).close()
    job.finish().expect(141, "task-failed")


@pytest.mark.parametrize("form", ["local", "front"])
def test_a_failed_jobs_output_waits_for_a_slow_reader(box, form):
    source = "print('x' * 150_000, flush=True); sys.exit(3)"
    job = box.start(source, form=form, stdout=subprocess.PIPE)
    job.process.stdout.peek(), time.sleep(6)
    assert len(job.process.stdout.read()) == 150_001
    job.finish().expect(3, "task-failed")
    job.process.stdout.close()


def test_a_rank_that_dies_while_ucx_fills_its_segment_leaves_no_file(box):
    """UCX writes megabytes to a named file before it unlinks and maps it."""
    source = """
        import resource
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        from mpi4py import MPI
        """
    box.run(source, "--each", form="alone").expect(128 + signal.SIGXFSZ, "task-failed")


def test_a_segment_that_a_dead_rank_never_shared_goes_and_one_in_use_stays(box):
    if not box.shm:
        pytest.skip("a private /dev/shm needs root, or user namespaces")
    older, in_use, own = (box.shm / name for name in ("mpich_shm_a_0", "mpich_shm_b_0", "data"))
    older.write_text("from before the job")
    source = """
        mark("up"), await_file("go")
        open("/dev/shm/open_mpi.0000", "w").close()
        open("/dev/shm/mpich_shm_c_0", "w").write("dead"), os.kill(os.getpid(), 9)
        """
    job = box.start(source, "--each", form="alone")
    box.marked("up")
    own.write_text("the user's"), in_use.write_text("another job's")
    with open(in_use):
        (box.dir / "go").touch()
        job.process.wait(PATIENCE)
    assert set(box.shm.iterdir()) == {older, in_use, own}
    older.unlink(), in_use.unlink(), own.unlink()
    job.finish().expect(137, "task-failed")


@pytest.mark.slow
def test_no_server_goes_past_mpi_init_before_all_have_come_out_of_it(box):
    box.write(
        """
        import mpi4py; mpi4py.rc.initialize = False
        if "server" in os.environ.get("_RANKGUARD_JOB", "") and os.environ["RANK"] == "1":
            from mpi4py import MPI
            MPI.Init_thread = lambda init=MPI.Init_thread: (init(), hang())
        """,
        "sitecustomize.py",
    )
    env = {"PYTHONPATH": f"{box.dir}:{box.env['PYTHONPATH']}"}
    job = box.run("hang()", "--startup-timeout", "8", n=3, env=env).expect(124, "deadline", rank=1)
    assert "rank 1 did not finish MPI_Init" in job.err


def test_why_rank_0_was_not_reached_is_kept_once_its_ticket_is_withdrawn(box):
    gate, ticket = net.Gate(key := bytes(32)), box.dir / "state/rankguard/launches/slurm-0-0-0-0"
    gate.close()
    ticket.parent.mkdir(parents=True)
    ticket.write_text(tickets.issue(gate.address, key))
    env = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "0", "SLURM_PROCID": "1"}
    os.utime(ticket, (0, time.time()))
    job = box.spawn(["rankguard", "--each", "--startup-timeout", "3", "true"], env)
    until(lambda: ticket.stat().st_atime or job.process.poll(), "the ticket to be read")
    ticket.unlink()
    assert job.finish().code == 124 and "--interface" in job.err and "--state-dir" not in job.err
