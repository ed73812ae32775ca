"""Served jobs, on every MPI build."""

import pytest

from harness import FORMS, LONG

sizes = pytest.mark.parametrize("n", [2, 4])
GRACE = ("--shutdown-grace", "1", "--stop-timeout", "1h", "--term-grace", "1h")


@pytest.mark.parametrize("form", FORMS)
def test_a_healthy_job_gives_results_in_rank_order_and_says_nothing(mpi, form):
    (mpi.dir / "beside.py").write_text("def twice(x): return 2 * x\n")
    job = mpi.run(
        """
        import threading, beside
        from rankguard import state
        def total(x):
            from mpi4py import MPI
            assert threading.current_thread() is threading.main_thread()
            return MPI.COMM_WORLD.allreduce(x + rankguard.rank())
        def remember(): state["mine"] = me()
        with rankguard.connect() as world:
            offset = 5
            assert world.size == 4
            assert world.run(total, 1) == [10] * 4
            assert world.submit(total, x=2).result() == [14] * 4
            assert world.run(lambda: me() + offset) == [5, 6, 7, 8]
            assert world.run(beside.twice, 3) == [6] * 4
            world.run(remember)
            assert world.run(lambda: rankguard.state) == [{"mine": r} for r in range(4)]
            assert world.run(lambda: (os.environ["RANK"], rankguard.size()))[3] == ("3", 4)
        print("done")
        """,
        n=4,
        form=form,
    )
    assert (job.expect(0).out, job.err) == ("done\n", "")


def test_one_rank_needs_no_launcher(mpi):
    job = mpi.run("print(rankguard.connect().run(rankguard.size))", form="alone")
    assert (job.expect(0).out, job.err) == ("[1]\n", "")


@sizes
def test_a_task_that_never_connects_keeps_its_status(mpi, n):
    assert "drop --serve" in mpi.run("sys.exit(3)", *LONG, n=n).expect(3, "task-failed").err


@sizes
def test_batches_run_once_and_in_order_across_connections(mpi, n):
    mpi.run(
        """
        with rankguard.connect() as world:
            world.submit(log, 0), world.run(log, 1), world.submit(log, 2)
        with rankguard.connect() as world:
            world.submit(log, 3)
            subprocess.run([sys.executable, "-c", "import rankguard, kit\\n"
                            "rankguard.connect().submit(kit.log, 4)"], check=True)
            world.run(log, 5)
        """,
        n=n,
    ).expect(0)
    assert {(mpi.dir / f"log{r}").read_text() for r in range(n)} == {"0\n1\n2\n3\n4\n5\n"}


@sizes
def test_a_world_that_comes_back_from_a_failure_is_usable(mpi, n):
    mpi.run(
        """
        import socket
        def fail(error):
            await_file("queued")
            if me() == 1: raise error
        with rankguard.connect() as world:
            for error in (ValueError("boom"), SystemExit(3)):
                failed, behind = world.submit(fail, error), world.submit(log, "skipped")
                mark("queued")
                caught = failed.exception()
                assert (caught.rank, caught.host) == (1, socket.gethostname())
                assert type(error).__name__ in caught.traceback and "in fail" in str(caught)
                assert isinstance(behind.exception(), rankguard.BatchSkipped)
                world.run(log, "next")
                os.unlink("queued")
        """,
        n=n,
    ).expect(0)
    assert {(mpi.dir / f"log{r}").read_text() for r in range(n)} == {"next\nnext\n"}


@sizes
def test_batches_queued_at_exit_finish(mpi, n):
    source = """
        world = rankguard.connect()
        for number in range(3): world.submit(lambda n=number: (time.sleep(0.1), log(n)))
        os._exit(0)
        """
    mpi.run(source, *LONG, n=n).expect(0)
    assert {(mpi.dir / f"log{r}").read_text() for r in range(n)} == {"0\n1\n2\n"}


@sizes
def test_a_failed_batch_that_does_not_drain_ends_the_job_after_the_grace(mpi, n):
    source = """
        rankguard.connect().submit(lambda: 1 / 0 if me() % 2 else hang()).exception()
        mark("saw it"), hang()
        """
    assert mpi.run(source, *GRACE, n=n).expect(1, "batch-failed").seconds > 1
    assert mpi.has("saw it")


@sizes
@pytest.mark.parametrize("wait", ["barrier", "hold_gil"])
def test_an_uncaught_batch_error_ends_the_job_at_once(mpi, n, wait):
    source = f"""
        def work():
            if me() == 1:
                await_file("waiting")
                raise ValueError("boom")
            mark("waiting"), {wait}()
        rankguard.connect().run(work)
        """
    job = mpi.run(source, *LONG, n=n).expect(1, "batch-failed", rank=1)
    assert "rankguard:   ValueError: boom" in job.said
    assert 'task.py", line 7, in work\n    raise ValueError' in job.record["cause"]["detail"]


@sizes
def test_a_failure_that_nobody_looks_at_fails_the_job(mpi, n):
    job = mpi.run("rankguard.connect().submit(lambda: 1 / (me() - 1))", *LONG, n=n)
    assert "ZeroDivisionError" in job.expect(1, "batch-failed", rank=1).err


@sizes
@pytest.mark.parametrize(("status", "code", "kind"), [(0, 124, "deadline"), (7, 7, "task-failed")])
def test_hung_batches_end_after_the_grace(mpi, n, status, code, kind):
    source = f"rankguard.connect().submit(hang); sys.exit({status})"
    assert mpi.run(source, *GRACE, n=n).expect(code, kind).seconds > 1


@sizes
@pytest.mark.parametrize(("signum", "code"), [("SIGKILL", 137), ("SIGSEGV", 139)])
def test_a_dead_rank_ends_a_waiting_task_at_once(mpi, n, signum, code):
    source = f"""
        world = rankguard.connect()
        try:
            world.run(lambda: os.kill(os.getpid(), signal.{signum}) if me() == 1 else barrier())
        except rankguard.WorldLost as lost:
            assert "rank 1" in str(lost)
            mark("lost")
        world.run(print)
        """
    job = mpi.run(source, *LONG, n=n).expect(code, "rank-died", rank=1)
    assert mpi.has("lost") and "WorldLost" in job.err and "out of memory" not in job.err


@sizes
def test_a_dead_rank_ends_a_sleeping_task_after_the_grace(mpi, n):
    source = "rankguard.connect().submit(lambda: me() or os.kill(os.getpid(), 9)); hang()"
    assert mpi.run(source, *GRACE, n=n).expect(137, "rank-died", rank=0).seconds > 1


@pytest.mark.parametrize("form", ["inside", "front"])
@pytest.mark.parametrize(
    ("fault", "code"), [("os.kill(os.getpid(), 9)", 137), ("MPI.COMM_WORLD.Abort(42)", 42)]
)
def test_the_launcher_returns_the_first_cause(mpi, form, fault, code):
    source = f"""
        def work():
            from mpi4py import MPI
            {fault} if me() == 2 else barrier()
        rankguard.connect().run(work)
        """
    mpi.run(source, *LONG, n=4, form=form).expect(code, "rank-died", rank=2)


@sizes
def test_what_cannot_be_pickled_fails_only_its_own_call(mpi, n):
    mpi.run(
        """
        import threading
        def explode(): raise RuntimeError("cannot be rebuilt")
        class Fragile:
            def __reduce__(self): return explode, ()
        class Stubborn(Exception):
            def __init__(self, a, b):
                super().__init__("stubborn text")
                self.lock = threading.Lock()
        def throw(): raise Stubborn(1, 2)
        with rankguard.connect() as world:
            for call, text in [
                ((print, threading.Lock()), "cannot pickle"), ((threading.Lock,), "cannot pickle"),
                ((print, Fragile()), "cannot be rebuilt"), ((Fragile,), "cannot be rebuilt"),
                ((throw,), "stubborn text"),
            ]:
                try:
                    world.run(*call)
                except (TypeError, rankguard.BatchError) as error:
                    assert text in str(error), error
                else:
                    sys.exit(f"{call} did not fail")
                assert world.run(me) == list(range(world.size))
            spoiled, behind = world.submit(threading.Lock), world.submit(me)
            assert spoiled.exception() and behind.result()
        """,
        n=n,
    ).expect(0)


@pytest.mark.xdist_group("memory")
@pytest.mark.slow
@pytest.mark.long
def test_values_over_2_gib_arrive_whole(mpi):
    source = """
        import numpy
        data = numpy.arange((2**31 + 4096) // 8)
        def check(array):
            array[0] = 0  # it is writable
            return array if me() == 1 else int(array.sum())
        total, back = rankguard.connect().run(check, data)
        assert total == data.sum() and numpy.array_equal(back, data)
        """
    mpi.start(source, "--peer-timeout", "10", "--stall-timeout", "20").finish(patience=300).expect(
        0
    )


@pytest.mark.slow
def test_large_values_of_every_shape_arrive_as_they_were_when_submitted(box):
    source = """
        import numpy
        with rankguard.connect() as world:
            array, blob = numpy.ones((300, 400)), os.urandom(300_000)
            gate = world.submit(await_file, "changed")
            echo = world.submit(lambda *xs: xs if me() % 2 else None, array, array.T[::2], blob)
            array[:] = 0
            mark("changed")
            for whole, strided, raw in echo.result()[1::2]:
                assert whole.sum() == 120_000 and strided.sum() == 60_000 and raw == blob
        """
    box.run(source, n=20).expect(0)  # more than one level of the tree


def test_many_threads_share_a_world(box):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        with rankguard.connect() as world, ThreadPoolExecutor(8) as pool:
            results = list(pool.map(lambda n: world.run(abs, -n), range(2000)))
        assert results == [[n, n] for n in range(2000)]
        """
    box.run(source).expect(0)


def test_leaving_the_block_raises_a_failure_that_nobody_looked_at(box):
    source = """
        with rankguard.connect() as world:
            world.submit(lambda: 1 / 0).add_done_callback(lambda _: None)
        with rankguard.connect() as world:
            world.submit(lambda: {}["second"])
        """
    job = box.run(source, *LONG).expect(1, "batch-failed")
    assert "KeyError" in job.record["cause"]["message"] and not job.record["later_causes"]


@pytest.mark.parametrize("wait", ["world.run(me)", "world.submit(me), world.close()"])
def test_a_callback_that_waits_is_refused_instead_of_hanging(box, wait):
    source = f"""
        def callback(_):
            try: {wait}
            except RuntimeError: mark("refused")
        with rankguard.connect() as world:
            world.submit(await_file, "added").add_done_callback(callback)
            mark("added"), await_file("refused")
        """
    box.run(source).expect(0)


@pytest.mark.slow
def test_a_task_that_submits_too_fast_is_slowed(box):
    source = """
        import resource, threading
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        world, sent, blob = rankguard.connect(), [], bytes(100 << 20)
        world.submit(await_file, "go")
        def flood():
            for _ in range(14): sent.append(world.submit(len, blob))
        thread = threading.Thread(target=flood)
        thread.start()
        while len(sent) < 10: time.sleep(0.01)
        thread.join(1)
        assert len(sent) == 10  # 1 GiB is queued
        mark("go"), thread.join()
        assert all(future.result() == [100 << 20] * 2 for future in sent)
        """
    box.run(source).expect(0)


def test_a_forked_child_connects_by_itself(box):
    source = """
        with rankguard.connect() as world:
            world.run(me)
            if not (child := os.fork()):
                os._exit(rankguard.connect().run(me) != [0, 1])
            assert os.waitpid(child, 0)[1] == 0 and world.run(me) == [0, 1]
        """
    box.run(source).expect(0)


def test_connecting_without_a_job_says_how_to_start_one(box):
    job = box.call("python", box.write("rankguard.connect()"))
    assert job.code == 1 and "rankguard -n 4 --serve python task.py" in job.err


def test_importing_the_package_loads_nothing_heavy(box):
    source = """
        rankguard.heartbeat(), rankguard.connect
        assert not {"mpi4py", "mlflow", "zmq", "rankguard_launcher"} & sys.modules.keys()
        """
    assert box.call("python", box.write(source)).code == 0


@pytest.mark.parametrize(
    ("leave", "code"), [("sys.exit(0)", 0), ("sys.exit(5)", 5), ("1 / 0", 1), ("None", 0)]
)
def test_a_child_that_a_batch_forks_does_not_answer_for_the_rank(box, leave, code):
    source = f"""
        def work():
            if not (child := os.fork()):
                return {leave}
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        world = rankguard.connect()
        assert world.run(work) == [{code}] * 2 and world.run(me) == [0, 1]
        """
    box.run(source).expect(0)


def test_a_callback_that_exits_does_not_stop_later_results(box):
    source = """
        world = rankguard.connect()
        world.submit(await_file, "go").add_done_callback(lambda _: sys.exit(3))
        mark("go")
        assert world.run(me) == [0, 1]
        """
    assert "cannot end the task" in box.run(source).expect(0).err


@pytest.mark.slow
def test_a_long_queue_of_every_size_comes_back_in_order_through_two_levels_of_ranks(box):
    source = """
        world, sizes = rankguard.connect(), [0] * 150 + [9_000, 17_000, 70_000, 200_000]
        futures = [world.submit(lambda data: (me(), data), bytes(size)) for size in sizes * 2]
        for size, future in zip(sizes * 2, futures):
            assert future.result() == [(rank, bytes(size)) for rank in range(18)]
        """
    box.run(source, n=18).expect(0)


def test_an_exception_between_batches_comes_with_its_traceback(box):
    source = """
        def ring(*_): raise ValueError("too late")
        def arm():
            signal.signal(signal.SIGALRM, ring)
            return os.getpid()
        os.kill(rankguard.connect().run(arm)[1], signal.SIGALRM), hang()
        """
    job = box.run(source, "--shutdown-grace", "0.1").expect(1, "rank-died", rank=1)
    assert "in ring" in job.record["cause"]["detail"]
