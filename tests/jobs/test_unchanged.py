"""Looking changes nothing: built-ins, descriptors, terminals, input and limits."""

import fcntl
import os
import pty
import struct
import subprocess
import termios

import pytest

from harness import FORMS

LOOK = """
import os, pickle, signal, sys
class Program: quit = sys.exit
for arguments in (), (None,), (3,), ((4,),), ((5, 6),), ("text",), (SystemExit(7),):
    try: Program().quit(*arguments)
    except SystemExit as error: print(error.args, error.code, error.__traceback__.tb_next)
print(sys.exit, sys.exit.__name__, pickle.loads(pickle.dumps(sys.exit)) is sys.exit)
print(sys.excepthook is sys.__excepthook__, sys.gettrace(), sys.getprofile(), sys.path)
print({"sitecustomize", "threading", "atexit", "json"} & sys.modules.keys())
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
caught = {number for number in range(1, 65) if int(status["SigCgt"], 16) >> number - 1 & 1}
crashes = {signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL, signal.SIGFPE}
print(caught - crashes, [signal.getsignal(number) for number in crashes], status["Threads"])
print([fd for fd in range(3, 200) if os.path.exists(f"/proc/self/fd/{fd}")])
"""


def test_a_program_sees_the_python_that_it_would_see_without_us(box):
    bare = box.call("python", "-c", LOOK)
    assert bare.code == 0 and bare.out
    assert box.call("rankguard", "--each", "python", "-c", LOOK).expect(0).out == bare.out


def test_a_sub_interpreter_is_silent(box):
    source = "import _testcapi; sys.exit(_testcapi.run_in_subinterp('import sys, threading'))"
    assert box.run(source, "--each").expect(0).err == ""


@pytest.mark.parametrize("form", ["alone", "local"])
def test_a_terminal_stays_one(box, form):
    master, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 33, 111, 0, 0))
    box.run("log(tuple(os.get_terminal_size(2)))", "--each", form=form, stderr=terminal).expect(0)
    assert (box.dir / "log0").read_text() == "(111, 33)\n"
    os.close(master), os.close(terminal)


def test_streams_that_share_a_file_keep_their_order(box):
    command = ["sh", "-c", "for n in $(seq 100); do echo $n; echo $n >&2; done"]
    job = box.run(None, "--each", form="alone", command=command, stderr=subprocess.STDOUT)
    assert job.expect(0).out.split() == [str(n // 2) for n in range(2, 202)]


@pytest.mark.parametrize("form", FORMS)
def test_a_debugger_on_rank_1_gets_the_input(box, form):
    source = "secret = 6 * 7\nif me(): breakpoint()\nelse: assert sys.stdin.read() == ''\npass"
    job = box.start(source, "--each", "--stdin-rank", "1", form=form, stdin=subprocess.PIPE)
    with job.process.stdin as stream:
        stream.write(b"p secret\nc\n")
    assert "42" in job.finish().expect(0).out


def test_a_stdin_rank_that_does_not_exist(box):
    assert (
        "--stdin-rank" in box.run("", "--each", "--stdin-rank", "2").expect(125, "setup-failed").err
    )


def test_megabytes_of_input_in_front_of_mpirun(mpi):
    (mpi.dir / "input").write_bytes(bytes(12 << 20))
    source = "time.sleep(2); print(len(sys.stdin.read()), end=' ')"
    with open(mpi.dir / "input") as data:
        job = mpi.run(source, "--each", form="front", stdin=data)
    assert sorted(job.expect(0).out.split()) == ["0", str(12 << 20)]


def test_input_across_hosts(box, labs):
    source = "log(len(open('/dev/stdin').read()))"
    lab = labs()
    for flags, size in ((), 1000), (("--stdin-rank", "1"), 12 << 20):
        (box.dir / "input").write_bytes(bytes(size))
        with open(box.dir / "input") as data:
            job = lab.start(box, source, "--each", *flags, form="front", srun=["-N2"], stdin=data)
            job.finish().expect(0)
    counts = [(box.dir / f"log{rank}").read_text().split() for rank in (0, 1)]
    assert counts == [["1000", "0"], ["1000", str(12 << 20)]]  # srun gives it to every task


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.slow
def test_many_programs_under_a_low_limit_on_open_files(box, at_once):
    source = f"""
        (done, tell), (stay, dismiss) = os.pipe(), os.pipe()
        for _ in range(200):
            if not os.fork():
                os.close(dismiss), rankguard.heartbeat(), os.write(tell, b"!")
                {at_once} and os.read(stay, 1), os._exit(0)
            os.read(done, 1)
        """
    script = f"ulimit -n 128; exec rankguard --each python {box.write(source)}"
    assert box.call("bash", "-c", script).expect(0).err == ""


@pytest.mark.root
@pytest.mark.parametrize("room", range(1, 10))
def test_a_limit_on_processes_gives_success_or_one_clear_refusal(box, room):
    user = str(40_000 + os.getpid() % 20_000)  # who has no other process
    limits = ["prlimit", f"--nproc={room}", "setpriv", f"--reuid={user}"]
    limits += ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    job = box.call(*limits, "rankguard", "--each", "sh", "-c", "echo out; echo err >&2")
    assert "Traceback" not in job.err
    assert (job.code, job.out, job.err) == (0, "out\n", "err\n") or "ulimit -u" in job.err
    assert room < 5 or job.code == 0
