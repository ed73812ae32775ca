"""Worlds that a notebook or a shell starts, or attaches to."""

import re
import signal

import psutil
import pytest

from harness import until
from lab import PMI, SCRIPT

STUCK = """
    def stuck():
        mark(f"in{me()}")
        while me(): sum(range(10**12))
        hang()
    """
CLIENT = """
    import numpy
    with rankguard.connect(job=sys.argv[1]) as world:
        world.run(lambda: os.system(f"echo shell {me()}") or print("warning", file=sys.stderr))
        print("after", flush=True)
        data = numpy.arange(1 << 20)
        assert all((back == data).all() for back in world.run(lambda array: array, data))
        assert list(world.map(abs, range(-50, 0))) == list(range(50, 0, -1))
        print(world.run(lambda: rankguard.state.setdefault("first", time.time()))[0])
        world.submit(lambda: 1 / 0).exception()
        running = world.submit(lambda: (mark("running"), hang()))
        await_file("running"), os.unlink("running"), world.interrupt()
    """


def held(job):
    return until(lambda: re.search(r"job='(.*)'", job.err), f"the world\n{job.err}")[1]


def test_a_world_of_ones_own_prints_here_and_ends_with_its_block(mpi):
    source = """
        with rankguard.start(2) as world:
            assert world.run(lambda: barrier() or print("hi", me())) == [None] * world.size
            print("after")
        assert not __import__("psutil").Process().children()
        """
    job = mpi.call("python", mpi.write(source)).expect(0)
    assert (sorted(job.out.split("\n")[:2]), job.out.split("\n")[2], job.err) == (
        ["hi 0", "hi 1"],
        "after",
        "",
    )


@pytest.mark.parametrize(
    ("leave", "code"), [("os.kill(os.getpid(), 9)", 137), ("1 / 0", 137), ("world.interrupt()", 0)]
)
def test_it_ends_with_its_owner(box, leave, code):
    source = f"""
        world = rankguard.start(2)
        world.submit(lambda: (mark("busy"), hang())), await_file("busy")
        if not os.fork(): os._exit(0)
        {leave}
        """
    job = box.spawn(["python", box.write(source)]).finish(linger=30 * ("kill" in leave))
    assert job.record["exit_code"] == code


def test_ctrl_c_at_any_moment_leaves_the_world_usable(box):
    source = """
        import random
        random.seed(0), signal.signal(signal.SIGALRM, signal.default_int_handler)
        with rankguard.start(2) as world:
            pool = world.executor()
            calls = [lambda: world.run(me), lambda: list(world.map(abs, range(9))),
                     lambda: pool.submit(me).result()]
            for call in calls: call()
            for call in calls * 100:
                try:
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.003))
                    while signal.getitimer(signal.ITIMER_REAL)[0]: call()
                    time.sleep(0.001)
                except KeyboardInterrupt: pass
                assert world.run(me) == [0, 1]
        """
    job = box.call("python", box.write(source))
    assert job.code == 0, job.err


def test_calls_finish_before_worlds_end_and_closed_worlds_hold_nothing(box):
    source = """
        with rankguard.start(1) as world:
            world.executor().submit(me).result()
            results = world.map(abs, range(-99, 0))
        assert sum(results) == 4950
        files = len(os.listdir("/proc/self/fd"))
        rankguard.start(1).close(), __import__("gc").collect()
        assert len(os.listdir("/proc/self/fd")) == files
        rankguard.start(1).executor().submit(lambda: (time.sleep(1.5), mark("late")))
        """
    assert box.call("python", box.write(source)).expect(0).err == "" and box.has("late")


def test_a_world_that_cannot_start_says_why(box):
    job = box.call("python", box.write("rankguard.start(launcher=['mpiexec', '-n', '2', 'x'])"))
    assert job.code == 1 and "did not start:\nrankguard: --hold takes no command" in job.err


def test_a_stuck_rank_is_named_and_restart_gives_fresh_ones_even_after_a_death(box):
    source = """
    def error_of(call):
        try: call()
        except (rankguard.BatchError, rankguard.WorldLost) as error: return error
    with rankguard.start(launcher=["mpiexec", "-n", "2"]) as world:
        world.run(lambda: rankguard.state.update(old=1))
        running = world.submit(stuck)
        await_file("in0", "in1")
        errors = error_of(world.interrupt), running.exception(), error_of(lambda: world.run(me))
        for error in errors:
            assert error.rank == 1 and "Rank 1 on" in str(error)
        world.restart()
        assert world.run(lambda: rankguard.state) == [{}, {}]
        assert isinstance(error_of(lambda: world.run(os._exit, 3)), rankguard.WorldLost)
        world.restart()
        assert world.run(me) == [0, 1]
    """
    job = box.call("python", box.write(STUCK + source))
    assert job.code == 0, job.err


def test_clients_attach_to_a_held_world_in_turn_until_it_is_stopped(box):
    world = box.spawn(["rankguard", "-n", "2", "--hold", "--shutdown-grace", "1"])
    first, second = (box.call("python", box.write(CLIENT), held(world)) for _ in range(2))
    assert (first.code, first.err) == (0, "warning\n" * 2)
    assert sorted(first.out.split("\n")[:2]) == ["shell 0", "shell 1"]
    assert first.out.split("\n")[2:] == second.out.split("\n")[2:] and world.out == ""
    source = (
        "w = rankguard.connect(sys.argv[1]); w.restart(); print(w.run(lambda: rankguard.state))"
    )
    assert box.call("python", box.write(source), held(world)).out == "[{}, {}]\n"
    box.call("rankguard", "stop")
    world.finish().expect(0, "notice")
    assert "has ended" in box.call("python", "task.py", held(world)).err


def test_the_interrupts_of_two_clients_each_stop_their_own_batches(box):
    source = """
        import threading
        first, second, third = (rankguard.connect(sys.argv[1]) for _ in range(3))
        running = first.submit(lambda: (mark("running"), hang()))
        await_file("running")
        waiting = [world.submit(mark, "ran") for world in (second, third)]
        for world in second, third: threading.Thread(target=world.interrupt).start()
        time.sleep(1)
        assert not running.done()
        first.interrupt()
        assert all(future.exception() for future in (running, *waiting))
        assert second.run(me) == [0, 1]
        """
    world = box.spawn(["rankguard", "-n", "2", "--hold"])
    client = box.call("python", box.write(source), held(world))
    assert client.code == 0 and not box.has("ran"), client.err
    world.signal(signal.SIGTERM), world.finish().expect(143, "signal")


def test_only_a_held_world_takes_clients(box):
    job = box.start("mark('up'), hang()")
    box.marked("up")
    client = box.call("python", "-c", f"import rankguard; rankguard.connect('{job.record['id']}')")
    assert "not started with --hold" in client.err
    job.signal(signal.SIGTERM), job.finish()


def test_across_hosts_a_client_attaches_from_anywhere_and_a_value_travels_once_to_each(mpi, labs):
    counting = """
        import numpy
        def received(): return int(open("/sys/class/net/eth0/statistics/rx_bytes").read())
        def check(share, common): return int(share[-1] + common.sum())
        with rankguard.start(launcher=sys.argv[1:]) as world:
            common, before = numpy.ones(4 << 20), world.run(received)
            shares = [numpy.full(1 << 17, rank) for rank in range(6)]
            assert world.scatter(check, shares, common) == [r + (4 << 20) for r in range(6)]
            grown = [(b - a) >> 20 for a, b in zip(before, world.run(received))]
            assert all(32 <= mebibytes < 60 for mebibytes in grown), grown
            assert world.on([5, 1]).scatter(check, shares[:2], common) == [4 << 20, 1 + (4 << 20)]
        """
    srun = "srun", PMI[mpi.build], "-N3", "-n6"
    lab = labs()
    lab.spawn(mpi, "python", mpi.write(counting), *srun).finish().expect(0)
    world = lab.spawn(mpi, "rankguard", "--hold", *srun)
    argv = SCRIPT, "on", lab.dir, "node3", "python", mpi.write(CLIENT), held(world)
    client = mpi.call(*argv)
    assert (client.code, client.out.split("\n")[6]) == (0, "after"), client.err
    world.signal(signal.SIGTERM), world.finish().expect(143, "signal")
    lab.assert_no_shared_memory()


@pytest.mark.parametrize("call", ["world.run(large, 0)", "list(world.map(large, [0]))"])
def test_a_client_that_is_cut_off_loses_the_world_and_does_not_hold_it_up(box, labs, call):
    source = f"""
        def large(_): return mark("running"), await_file("cut"), bytes(64 << 20)
        world = rankguard.connect(sys.argv[1])
        try: {call}
        except rankguard.WorldLost as error: print(error)
        """
    lab = labs()
    launcher = "srun", PMI[box.build], "-N2", "-wnode[1-2]"
    world = lab.spawn(box, "rankguard", "--hold", "--peer-timeout", "5", *launcher)
    client = box.spawn([SCRIPT, "on", lab.dir, "node3", "python", box.write(source), held(world)])
    box.marked("running"), lab.do("partition", "node3"), (box.dir / "cut").touch()
    assert "is cut off" in client.finish().out
    box.write("print(rankguard.connect(sys.argv[1]).run(me))")
    assert lab.spawn(box, "python", "task.py", held(world)).finish().out == "[0, 1]\n"
    world.signal(signal.SIGTERM), world.finish().expect(143, "signal")


@pytest.mark.torch
def test_in_a_jupyter_kernel_output_comes_to_its_cell_and_an_interrupt_spares_the_world(box):
    source = """
    from jupyter_client.manager import start_new_kernel
    manager, client = start_new_kernel()
    def cell(code, meanwhile=None):
        shown = []
        def hear(message):
            content = message["content"]
            shown.append(content.get("text") or content.get("ename") or "")
            if meanwhile and "".join(shown).count("waiting") == 2 and "waiting" in shown[-1]:
                meanwhile()
        client.execute_interactive(code, output_hook=hear, timeout=80)
        return "".join(shown)
    assert cell("import rankguard, time; from kit import *; world = rankguard.start(2)") == ""
    assert cell("world.run(lambda: rankguard.state.update(a=me()) or print('hi'));") == "hi\\nhi\\n"
    for call in "world.run(wait, 0)", "list(world.map(wait, [0, 1]))":
        code = "wait = lambda _: (print('waiting'), time.sleep(1000))\\n" + call
        assert cell(code, manager.interrupt_kernel) == "waiting\\nwaiting\\nKeyboardInterrupt"
    assert cell("print(world.run(lambda: rankguard.state['a']))") == "[0, 1]\\n"
    code = "world.run(lambda: (print('waiting'), me() and barrier(), time.sleep(1000)))"
    assert cell(code, lambda: (time.sleep(0.5), manager.interrupt_kernel())).endswith("BatchError")
    assert cell("world.restart(); print(world.run(me))").endswith("[0, 1]\\n")
    client.stop_channels(), manager.shutdown_kernel(now=True)
    """
    env = {"HOME": str(box.dir), "JUPYTER_RUNTIME_DIR": str(box.dir)}
    job = box.spawn(["python", box.write(source)], env).finish(linger=30)
    assert job.code == 0, job.err


FREEZING = """
    import psutil
    def freeze(depth=2):
        "The guard, and then the hub."
        (guard,) = psutil.Process().children()
        for process in [guard, *guard.children()][2 - depth :]: process.suspend()
    """


@pytest.mark.parametrize(
    "steps",
    [
        "freeze(); world.close()",
        "freeze(1); world.restart(); assert world.run(me) == [0]; world.close()",
        "running = world.submit(hang); freeze(1); assert running.exception(); world.close()",
        pytest.param("freeze(1)", marks=pytest.mark.repeat),
        pytest.param("world.submit(hang); freeze(); 1 / 0", marks=pytest.mark.repeat),
    ],
)
@pytest.mark.slow
def test_no_wait_of_an_owner_outlasts_a_frozen_hub(box, steps):
    source = f"{FREEZING}world = rankguard.start(1)\n    {steps}"
    job = box.spawn(["python", box.write(source)], {"RANKGUARD_PEER_TIMEOUT": "3"}).finish()
    assert job.code == ("1 / 0" in steps), job.err


def slow_launcher(box):
    box.write("#!/bin/sh\n[ $1 = --version ] || { touch launched; exec sleep 999; }\n", "srun")
    (box.dir / "srun").chmod(0o755)
    return ["./srun", "-n", "2"]


@pytest.mark.slow
def test_start_gives_up_on_a_hub_that_freezes_before_the_ranks_are_ready(box):
    source = box.write(f"rankguard.start(launcher={slow_launcher(box)})")
    owner = box.spawn(["python", source], {"RANKGUARD_PEER_TIMEOUT": "3"})
    until(lambda: box.has("launched"), "the launch")
    psutil.Process(owner.process.pid).children()[0].children()[0].suspend()
    assert "did not start: the world's rankguard has not answered for 3 s" in owner.finish().err


@pytest.mark.slow
def test_connect_gives_up_on_such_a_hub_too(box):
    world = box.spawn(["rankguard", "--hold", "--peer-timeout", "3", *slow_launcher(box)])
    until(lambda: box.has("launched") and box.records(), "the launch")
    (hub,) = psutil.Process(world.process.pid).children()
    sockets = len(hub.net_connections("unix"))
    client = box.spawn(["python", box.write(f"rankguard.connect({world.record['id']!r})")])
    until(lambda: len(hub.net_connections("unix")) > sockets or client.process.poll(), "a call")
    hub.suspend()
    assert "does not answer" in client.finish().err
    hub.kill(), world.finish()


def test_a_program_that_ends_normally_waits_for_its_batches(box):
    source = "rankguard.start(1).submit(lambda: (time.sleep(1.5), mark('late')))"
    assert box.call("python", box.write(source)).expect(0).err == "" and box.has("late")


def test_a_batch_can_print_after_its_client_is_killed(box):
    source = """
        def work(): mark("running"), await_file("killed"), print("still here"), mark("done")
        rankguard.connect(sys.argv[1]).run(work)
        """
    world = box.spawn(["rankguard", "-n", "1", "--hold"])
    client = box.spawn(["python", box.write(source), held(world)])
    box.marked("running"), client.signal(signal.SIGKILL), client.finish()
    (box.dir / "killed").touch(), box.marked("done")
    world.signal(signal.SIGTERM), world.finish().expect(143, "signal")
    assert world.out == "still here\n"
