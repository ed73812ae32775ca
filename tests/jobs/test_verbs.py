"""scatter, views, map and the executor; large values; and interrupts."""

import pytest

from harness import LONG


def test_scatter_and_views_reach_only_their_ranks(mpi):
    source = """
        import numpy
        with rankguard.connect() as world:
            assert world.scatter(lambda x, y, z: (me(), x + y + z), range(4), 10, z=100) == [
                (r, 110 + r) for r in range(4)]
            some = world.on([3, 1])
            assert (some.size, some.run(me), world.on(2).submit(me).result()) == (2, [3, 1], [2])
            assert some.scatter(log, "ab") == [None, None]
            sizes = [1, 30_000, 1_000_000, 700_000]
            shares, common = [numpy.full(n, n) for n in sizes], numpy.arange(600_000)
            for got, share in zip(world.scatter(lambda a, b: a + b[-1], shares, common), shares):
                assert numpy.array_equal(got, share + 599_999)
            assert some.scatter(lambda a, b: a[0] // b[10], shares[2:], common) == [10**5, 70_000]
            for bad in (lambda: world.scatter(log, "abc"), lambda: world.scatter(log, iter(int, 1)),
                        lambda: world.on([]), lambda: world.on([4]), lambda: world.on([1, 1])):
                try: bad()
                except ValueError: continue
                sys.exit("it was not refused")
        """
    mpi.run(source, n=4).expect(0)
    assert {p.name: p.read_text() for p in mpi.dir.glob("log?")} == {"log3": "a\n", "log1": "b\n"}


@pytest.mark.slow
def test_items_find_their_ranks_through_two_levels(box):
    source = """
        items = [bytes([rank]) * (200_000 if rank % 3 else 1) for rank in range(19)]
        assert rankguard.connect().scatter(lambda item: item[0] - me(), items) == [0] * 19
        assert rankguard.connect().on([18]).run(me) == [18]
        """
    box.run(source, n=19).expect(0)


@pytest.mark.parametrize(
    ("call", "rank"),
    [
        ("world.scatter(work, [1, 0])", 1),
        ("world.on([1]).run(work, 0)", 1),
        ("list(world.map(work, [1, 0]))", ...),
        ("pool = world.executor(); pool.submit(work, 1); pool.submit(work, 0).result()", ...),
    ],
)
def test_the_first_error_comes_at_once_and_ends_the_job_with_its_traceback(box, call, rank):
    source = f"""
        def work(number): hang() if number else 1 / 0
        world = rankguard.connect()
        {call}
        """
    job = box.run(source, *LONG).expect(1, "batch-failed", rank=rank)
    assert "in work" in job.record["cause"]["detail"] and "BatchError" in job.err


def test_map_is_ordered_lazy_and_bounded_and_leaves_room_for_other_calls(mpi):
    source = """
        import itertools, numpy
        def counted():
            for read[0] in itertools.count(): yield read[0]
        def reused():
            array = numpy.zeros(2)
            for array[0] in range(500): yield array
        read = [0]
        with rankguard.connect() as world:
            squares = world.map(pow, range(3000), itertools.repeat(2))
            assert list(squares) == [n * n for n in range(3000)]
            assert list(world.map(abs, range(-10, 0), chunksize=3)) == list(range(10, 0, -1))
            assert list(world.map(lambda a: a[0], reused())) == list(range(500))
            assert list(world.map(abs, [])) == []
            for number in world.map(abs, counted()):
                assert read[0] < number + 5000
                if number % 10_000 == 0: assert world.run(me) == [0, 1, 2]
                if number == 30_000: break
            big = world.map(lambda _: bytes(16 << 20), counted())
            assert [len(next(big)) for _ in range(20)] == [16 << 20] * 20 and read[0] < 30
            big.close()
            assert sum(world.map(abs, range(50), progress=True)) == 1225
        """
    assert "50/50" in mpi.run(source, n=3).expect(0).err


@pytest.mark.slow
def test_map_sends_a_short_input_at_once_and_holds_few_bytes_when_results_grow(box):
    source = """
        import resource
        def trickle():
            yield 0
            while not os.path.exists("seen"): time.sleep(0.01); yield 1
        with rankguard.connect() as world:
            before = world.map(lambda _: rankguard.state.get("new"), range(200))
            world.run(lambda: rankguard.state.update(new=1))
            assert not any(before)
            for _ in world.map(abs, trickle()): mark("seen")
            results = world.map(bytes, [1] * 6000 + [500_000] * 3000)
            for number, _ in enumerate(results):
                if number == 5999: world.run(me)
            assert number == 8999 and resource.getrusage(0).ru_maxrss < 600 << 10
        """
    box.run(source).expect(0)


def test_a_slow_item_among_quick_ones_holds_no_other_back(box):
    source = """
        def work(number):
            if number == 5000: await_file("5001", "5002", "5999")
            if number in (5001, 5002, 5999): mark(str(number))
            return number
        assert list(rankguard.connect().map(work, range(6000))) == list(range(6000))
        """
    box.run(source).expect(0)


def test_a_maps_failure_is_raised_and_one_that_it_never_comes_to_does_no_harm(box):
    source = """
        import threading
        def broken():
            yield from (1, 2); raise KeyError("input")
        def caught(results, kind=rankguard.BatchError):
            got = []
            try: got.extend(results)
            except kind as error: return got, str(error)
        with rankguard.connect() as world:
            assert "ZeroDivision" in caught(world.map(lambda n: 1 / n, [1, 0]))[1]
            assert "pickled" in caught(world.map(lambda _: threading.Lock(), [1]))[1]
            assert caught(world.map(abs, broken()), KeyError)[0] == [1, 2]
            unread = world.map(lambda n: (mark("ran"), 1 / n), [0])
            await_file("ran"), time.sleep(1.5)
            assert world.run(me) == [0, 1]
        """
    box.run(source, "--shutdown-grace", "1").expect(0)


@pytest.mark.torch
def test_the_executor_is_good_for_asyncio_and_dask_and_keeps_its_order_among_batches(box):
    source = """
        import asyncio, concurrent.futures, dask.array
        async def gather():
            loop = asyncio.get_running_loop()
            return await asyncio.gather(*(loop.run_in_executor(pool, abs, -n) for n in range(50)))
        with rankguard.connect() as world, world.executor() as pool:
            assert isinstance(pool, concurrent.futures.Executor)
            assert asyncio.run(gather()) == list(range(50))
            assert dask.array.arange(1000, chunks=50).sum().compute(scheduler=pool) == 499_500
            failed, fine = pool.submit(int, "x"), pool.submit(int, "11", base=2)
            assert "ValueError" in failed.exception().__cause__.traceback and fine.result() == 3
            try: list(pool.map(lambda n: (mark(f"n{n}"), await_file("n0", "n1"), 1 / 0), [0, 1]))
            except ZeroDivisionError: pass
            held = [pool.submit(lambda: (mark(f"busy{me()}"), await_file("go"))) for _ in range(2)]
            dropped, kept = pool.submit(mark, "dropped"), pool.submit(mark, "kept")
            await_file("busy0", "busy1")
            assert dropped.cancel() and not held[0].cancel()
            after = world.submit(os.path.exists, "kept")
            mark("go")
            assert after.result() == [True, True]
        rankguard.connect().executor().submit(lambda: (time.sleep(0.3), mark("late")))
        """
    box.run(source).expect(0)
    assert box.has("late") and not box.has("dropped")


@pytest.mark.parametrize(
    "call", ["list(world.map(die, [0]))", "world.executor().submit(die, 0).result()"]
)
def test_a_rank_that_dies_of_an_item_loses_the_world(box, call):
    source = f"world, die = rankguard.connect(), lambda _: os.kill(os.getpid(), 9)\n{call}"
    assert "WorldLost" in box.run(source, *LONG).expect(137, "rank-died").err


def test_an_executors_failure_that_nobody_looks_at_fails_the_job(box):
    box.run("rankguard.connect().executor().submit(int, 'x')", *LONG).expect(1, "batch-failed")


SHARING = """
    import numpy
    def file_of(address):
        for line in open("/proc/self/maps"):
            low, high = (int(n, 16) for n in line.split()[0].split("-"))
            if low <= address < high: return line.split()[4] if "rankguard-value" in line else None
    def scribble(array):
        array[me()] = -1; barrier()
        return file_of(array.ctypes.data), array[:rankguard.size()].tolist()
    """


def test_ranks_share_one_copy_and_may_write_to_it(mpi):
    source = """
    with rankguard.connect() as world:
        data = numpy.ones(1 << 20, int)
        files, views = zip(*world.run(scribble, data))
        assert len(set(files)) == 1 and files[0] and views == ([-1, 1], [1, -1])
        back = world.run(lambda: numpy.full(1 << 20, me()))
        back[1][0] = 5
        assert all(file_of(array.ctypes.data) for array in back) and back[1].sum() == 4 + 2**20
        def counts():
            return [len(os.listdir("/proc/self/fd")), open("/proc/self/maps").read().count("-val")]
        before = world.run(counts)
        for n in range(10): world.run(lambda n, a: rankguard.state.setdefault(n, a), n, data)
        assert world.run(counts) == [[fds, maps + 10] for fds, maps in before]
        world.run(lambda: rankguard.state.clear())
        assert world.run(counts) == before
    """
    mpi.run(SHARING + source).expect(0)


@pytest.mark.torch
def test_cpu_tensors_take_that_way_and_others_arrive_as_ever(box):
    source = """
    import torch
    with rankguard.connect() as world:
        plain = torch.arange(1 << 22).to(torch.bfloat16).view(4, -1)
        assert all(world.run(lambda t: file_of(t.data_ptr()), plain))
        for tensor in (plain, plain.T, plain[1], torch.ones(1 << 16, requires_grad=True)):
            back = world.run(lambda t: t, tensor)[1]
            assert torch.equal(back, tensor) and back.requires_grad == tensor.requires_grad
    """
    box.run(SHARING + source).expect(0)


def test_an_interrupt_reaches_every_rank_drops_the_queue_and_keeps_the_state(mpi):
    source = """
        def work():
            rankguard.state["kept"] = me()
            try: mark(f"in{me()}"), hang()
            finally: log("unwound")
        with rankguard.connect() as world:
            world.interrupt()
            running, behind = world.submit(work), world.submit(log, "behind")
            await_file("in0", "in1"), world.interrupt()
            assert running.done() and "KeyboardInterrupt" in running.exception().traceback
            assert isinstance(behind.exception(), rankguard.BatchSkipped)
            call = world.executor().submit(lambda: (mark("called"), hang()))
            await_file("called"), world.interrupt()
            assert "KeyboardInterrupt" in call.exception().traceback
            assert world.run(lambda: rankguard.state["kept"]) == [0, 1]
        """
    mpi.run(source).expect(0)
    assert {path.read_text() for path in mpi.dir.glob("log?")} == {"unwound\n"}


def test_each_item_of_a_long_chunk_is_progress(box):
    source = "list(rankguard.connect().map(time.sleep, [0.1] * 60, chunksize=60))"
    box.run(source, "--stall-timeout", "3", "--stall-start-timeout", "1m").expect(0)


def test_an_earlier_interrupts_deadline_does_not_count_for_a_later_one(box):
    source = """
        def work(name, tidying):
            try: mark(name), hang()
            finally: time.sleep(tidying)
        world = rankguard.connect()
        world.submit(work, "first", 0), await_file("first"), world.interrupt()
        second = world.submit(work, "second", 1.2)
        await_file("second"), time.sleep(2.5), world.interrupt()
        assert "KeyboardInterrupt" in second.exception().traceback
        """
    box.run(source, n=1).expect(0)
