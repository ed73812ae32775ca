"""What a program that was written for Python's other pools may count on."""

import gzip

import pytest

from harness import LONG
from lab import PMI

SCRIPT = """
    import concurrent.futures, dataclasses, enum, functools, multiprocessing, pickle, threading
    SCALE, lock = None, None
    @dataclasses.dataclass
    class Point:
        x: int
        def twice(self): return Point(square(2) // 2 * self.x)
        @property
        def is_locked(self): return lock is not None
    class Colour(enum.Enum): RED = 1
    class Odd(Exception): pass
    class Child(multiprocessing.get_context("spawn").Process):
        def run(self): sys.exit(square(3))
    def square(x): return x * x
    def set_scale(scale):
        global SCALE
        SCALE = scale
    def scaled(x): return SCALE * x
    def throw(_): raise Odd(Colour.RED)
    @functools.cache
    def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
    """


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_call_can_give_the_scripts_functions_and_classes_to_multiprocessing(box, method):
    source = f"""
    def work(point):
        global lock
        lock = threading.Lock()
        with multiprocessing.get_context("{method}").Pool(1, set_scale, [10]) as pool:
            assert pool.map(square, [2, 3]) == [4, 9] and pool.map(scaled, [2]) == [20]
            assert pool.apply(fib, [30]) == 832040
            assert pool.apply(getattr, [point, "is_locked"]) == ("{method}" == "fork")
            try: pool.map(throw, [0])
            except Odd as error: assert error.args[0] is Colour.RED
            return pool.apply(Point.twice, [pickle.loads(pickle.dumps(point))])
    assert list(rankguard.connect().map(work, [Point(4)])) == [Point(8)]
    """
    box.run(SCRIPT + source, n=1).expect(0)


def test_a_pool_that_a_rank_keeps_can_run_what_is_sent_later(box):
    source = """
    def begin():
        pool = concurrent.futures.ProcessPoolExecutor(1, initializer=set_scale, initargs=[10])
        rankguard.state["pool"] = pool
        return pool.submit(square, 2).result()
    def use(*call): return rankguard.state["pool"].submit(*call).result()
    def spawn():
        (child := Child()).start(), child.join()
        return child.exitcode
    world = rankguard.connect()
    assert world.run(begin) == [4] and world.run(use, square, 3) == [9]
    assert world.run(use, scaled, 3) == [30] and world.run(use, Point, 1) == [Point(1)]
    assert world.run(spawn) == [9]
    """
    box.run(SCRIPT + source, n=1).expect(0)


def test_a_function_and_its_items_have_the_same_globals(box):
    source = """
        calls = 0
        class Item:
            def read(self): return calls
        def work(item):
            global calls
            calls += 1
            return item.read()
        def readers():
            global number
            for number in range(3): yield lambda: number
        world = rankguard.connect()
        assert list(world.map(work, [Item()] * 3)) == [1, 2, 3]
        assert world.scatter(work, [Item()]) == [1]
        assert list(world.map(lambda read: read(), readers())) == [0, 1, 2]
        """
    box.run(source, n=1).expect(0)


def test_a_class_that_comes_back_with_a_result_is_left_as_it_is(box):
    source = """
        RATE = 1
        class Account:
            opened = 0
            def rate(self): return RATE
        def open_one():
            Account.opened = 99
            return Account()
        account = rankguard.connect().run(open_one)[0]
        RATE = 2
        assert (type(account), account.rate(), Account.opened) == (Account, 2, 0)
        """
    box.run(source, n=1).expect(0)


def test_an_executor_raises_the_calls_own_exception(box):
    source = """
        import asyncio, dataclasses, subprocess, threading
        class Stubborn(KeyError):
            def __init__(self, code, why):
                super().__init__(why)
                self.code, self.lock = code, threading.Lock()
        class Empty(Exception):
            def __len__(self): return 0
        class Fragile:
            def __reduce__(self): return int, ("x",)
        def throw(kind, *args): raise kind(*args)
        def unknown():
            sys.modules["only_here"] = module = type(sys)("only_here")
            exec("class Error(Exception): pass", vars(module))
            raise module.Error("far")
        def caught(kind, *call):
            try: pool.submit(*call).result()
            except kind as error: return error
            sys.exit(f"{call} did not raise")
        async def from_asyncio():
            try: await asyncio.get_running_loop().run_in_executor(pool, int, "x")
            except ValueError: return True
        with rankguard.connect() as world, world.executor() as pool:
            cause = caught(ValueError, throw, ValueError, "plain").__cause__
            assert cause.rank in (0, 1) and "in throw" in cause.traceback and cause.host
            assert caught(FileNotFoundError, open, "none").filename == "none"
            assert caught(subprocess.CalledProcessError, subprocess.check_call, "false").returncode
            assert caught(SystemExit, sys.exit, 3).code == 3
            stubborn = caught(Stubborn, throw, Stubborn, 7, "why")
            assert (stubborn.code, stubborn.args) == (7, ("why",))
            assert "lock" in str(caught(ValueError, lambda: throw(ValueError, threading.Lock())))
            assert "far" in str(caught(rankguard.BatchError, unknown))
            caught(Empty, throw, Empty), caught(TypeError, threading.Lock)
            caught(ValueError, Fragile), caught(ValueError, id, Fragile())
            assert isinstance(pool.submit(id, threading.Lock()).exception(), TypeError)
            results = pool.map(int, ["1", "x", "y"], chunksize=2)
            assert next(results) == 1
            try: next(results), sys.exit("map did not raise")
            except ValueError as error: assert "'x'" in str(error)
            assert asyncio.run(from_asyncio())
        """
    box.run(source).expect(0)


@pytest.mark.parametrize("sender", ["world", "world.executor()"])
def test_a_callback_counts_as_a_look_however_late_it_runs(box, sender):
    source = f"""
        from concurrent.futures import Future
        with rankguard.connect() as world:
            future = {sender}.submit(lambda: (await_file("go"), int("x")))
            Future.add_done_callback(future, lambda _: hang())  # holds up the next, and is no look
            future.add_done_callback(bool)
            mark("go")
        """
    box.run(source).expect(0)


def test_a_failed_call_can_be_looked_at_late_and_its_block_waits_for_the_others(box):
    source = """
        try:
            with rankguard.connect().executor() as pool:
                failed = pool.submit(int, "x")
                pool.submit(time.sleep, 1.5).result()
                pool.submit(lambda: (time.sleep(0.3), mark("last")))
                failed.result()
        except ValueError: assert os.path.exists("last")
        """
    box.run(source, "--shutdown-grace", "1").expect(0)


def test_a_lost_world_is_a_broken_executor(box):
    source = """
        from concurrent.futures import BrokenExecutor
        pool = rankguard.connect().executor()
        for _ in range(2):
            try: pool.submit(os._exit, 3).result()
            except BrokenExecutor as error: print(isinstance(error, rankguard.WorldLost))
        """
    assert box.run(source, *LONG, n=1).expect(3, "rank-died").out == "True\nTrue\n"


def test_a_map_whose_results_nobody_takes_runs_every_item(box):
    source = """
        def count(): return sum(len(open(n).readlines()) for n in os.listdir() if n[:3] == "log")
        with rankguard.connect() as world:
            world.map(log, iter(range(100)))
            assert world.run(count) == [100, 100]
            world.map(abs, iter(int, 1)).close()
            world.map(int, "x")
            try: world.run(me), sys.exit("its failure was lost")
            except rankguard.BatchError: pass
            kept = world.map(lambda n: log(n) or n, iter(range(100)))
        assert count() == 200 and list(kept) == list(range(100))
        rankguard.connect().map(log, iter(range(100)))
        """
    box.run(source).expect(0)
    assert sum(len(path.read_text().split()) for path in box.dir.glob("log?")) == 300


def test_a_dropped_map_that_fails_at_exit_fails_the_job(box):
    box.run("rankguard.connect().map(int, 'x')", *LONG, n=1).expect(1, "batch-failed")


MPI_PROGRAM = """
    def size(_):
        code = "from mpi4py import MPI; print(MPI.COMM_WORLD.size)"
        os.environ["OMPI_MCA_btl"] = "self"  # alone, Open MPI 5 always leaves a file in /dev/shm
        return subprocess.check_output([sys.executable, "-c", code], text=True)
    with rankguard.connect() as world:
        assert list(world.map(size, [0])) == ["1\\n"] and world.on(1).run(size, 0) == ["1\\n"]
        world.run(barrier)
    """


@pytest.mark.parametrize("form", ["local", "front"])
def test_an_mpi_program_that_a_call_starts_is_a_world_of_one(mpi, form):
    mpi.run(MPI_PROGRAM, form=form).expect(0)


def test_the_same_under_slurm(mpi, lab):
    argv = "rankguard", "srun", PMI[mpi.build], "-N2", "python", mpi.write(MPI_PROGRAM)
    lab.spawn(mpi, *argv).finish().expect(0)


def test_a_call_can_start_a_job_of_its_own(mpi):
    source = """
        code = "from mpi4py import MPI; assert MPI.COMM_WORLD.size == 2"
        argv = ["rankguard", "-n", "2", "--each", "--state-dir", "inner", "python", "-c", code]
        rankguard.connect().on(0).run(subprocess.check_call, argv)
        """
    mpi.run(source, n=1).expect(0)


def test_a_limit_on_the_size_of_files_does_not_limit_batches(box):
    source = """
        import numpy
        with rankguard.connect() as world:
            world.submit(await_file, "queued")
            marks = [bytes([n % 256]) for n in range(900)]
            futures = [world.submit(bytes.count, each * 50_000, each) for each in marks]
            mark("queued")
            assert all(future.result() == [50_000] * 2 for future in futures)
            data = numpy.arange(8 << 20)
            assert all((back == data).all() for back in world.run(lambda array: array, data))
            sums = world.scatter(lambda a, b: a.sum() - b.sum(), [data + 1, data + 2], data)
            assert sums == [8 << 20, 16 << 20] and world.on(1).run(len, data) == [8 << 20]
            failed, skipped = world.submit(int, "x"), world.submit(len, data)
            assert failed.exception() and (skipped.exception() or skipped.result())
            assert list(world.map(len, [data])) == [8 << 20] and world.run(me) == [0, 1]
            world.submit(lambda array: log(array[-1]), data)
        """
    line = f"ulimit -f 20000; exec rankguard -n 2 python {box.write(source)}"
    box.call("bash", "-c", line).expect(0)
    assert (box.dir / "log1").read_text() == f"{(8 << 20) - 1}\n"


@pytest.mark.parametrize(
    "call",
    [
        "world.run(in_state)",
        "world.run(in_global, 0), world.run(gc.collect)",
        "world.run(in_global, 0)",
        "list(world.map(in_global, range(6)))",
        "list(world.executor().map(in_global, range(6)))",
    ],
)
def test_a_file_that_a_call_leaves_open_is_whole_in_the_end(box, call):
    source = f"""
        import gc, gzip
        file = None
        def opened():
            return gzip.open(f"{{os.urandom(4).hex()}}.gz", "wt")
        def in_state():
            rankguard.state["file"] = opened()
            print("a line", file=rankguard.state["file"])
        def in_global(_):
            global file
            file = file or opened()
            print("a line", file=file)
        with rankguard.connect() as world: {call}
        """
    box.run(source).expect(0)
    lines = b"".join(gzip.decompress(path.read_bytes()) for path in box.dir.glob("*.gz"))
    assert lines == b"a line\n" * (6 if "map" in call else 2)
