"""A signal that waits for a stopped process goes to whichever of its threads wakes first."""

import signal

import psutil

from harness import LONG, until
from rankguard._wire.board import INTERRUPTING
from rankguard_launcher.system import mainthread, procfs

RANKS = 4
NO_DRAIN = (*LONG, "--shutdown-grace", "0.1")  # the batch never ends
TASK = """
    def batch():
        try: native_threads(50), mark(f"in{me()}"), hang()
        finally: mark(f"out{me()}")
    world = rankguard.connect()
    world.submit(batch), await_file("stopped")
    """


def stop_servers(box):
    servers = [psutil.Process(box.marked(f"in{rank}")["pid"]) for rank in range(RANKS)]
    until(lambda: all(server.status() == psutil.STATUS_SLEEPING for server in servers))
    for server in servers:
        server.suspend()
    until(lambda: all(server.status() == psutil.STATUS_STOPPED for server in servers))
    (box.dir / "stopped").touch()
    return servers


def awaits(server, signum):
    return any(procfs.find(server.pid).has(mask, signum) for mask in ("SigPnd", "ShdPnd"))


def test_stopped_servers_end_at_once(box):
    job = box.start(TASK + "os._exit(7)", *NO_DRAIN, n=RANKS)
    stop_servers(box)
    job.finish().expect(7, "task-failed")


def test_an_interrupt_wakes_batches_that_were_stopped_when_it_came(box):
    source = """
    try: world.interrupt()
    except rankguard.BatchError: pass  # they may stay stopped for long enough to count as stuck
    await_file(*(f"out{rank}" for rank in range(world.size))), os._exit(7)
    """
    job = box.start(TASK + source, *LONG, n=RANKS)
    servers = stop_servers(box)
    until(lambda: all(awaits(server, INTERRUPTING) for server in servers), "the interrupt")
    for server in servers:
        server.resume()
    job.finish().expect(7, "task-failed")


def test_a_stopped_batch_gets_to_run_its_own_handler_of_term(box):
    source = """
    def save(*_): log("saved"), os._exit(0)
    rankguard.connect().run(lambda: signal.signal(signal.SIGTERM, save) and None)
    """
    job = box.start(source + TASK + "os._exit(7)", *NO_DRAIN, n=RANKS)
    stop_servers(box)
    job.finish().expect(7, "task-failed")
    assert [(box.dir / f"log{rank}").read_text() for rank in range(RANKS)] == ["saved\n"] * RANKS


def test_a_signal_that_the_main_thread_blocks_reaches_the_thread_that_waits_for_it(box):
    source = """
    import threading
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    waiter = threading.Thread(target=signal.sigwait, args=[[signal.SIGTERM]])
    waiter.start(), mark("waiting"), waiter.join()
    """
    program = box.spawn(["python", box.write(source)])
    mainthread.send(procfs.find(box.marked("waiting")["pid"]), signal.SIGTERM)
    assert program.finish().code == 0
