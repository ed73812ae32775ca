"""--server trtllm, against a small MPI server that speaks TensorRT-LLM's stop protocol."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from harness import LONG

KEY, ADDRESS = "TLLM_SPAWN_PROXY_PROCESS_IPC_HMAC_KEY", "TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR"
WORKSPACE = "FLASHINFER_WORKSPACE_BASE"
SERVER = f"""
    import hmac, json, pickle, zmq
    from mpi4py import MPI
    json.dump(dict(os.environ), open(f"env{{os.environ['NAME']}}{{MPI.COMM_WORLD.rank}}", "w"))
    if os.environ.get("VICTIM") == str(MPI.COMM_WORLD.rank):
        await_file("up"), exec(os.environ["FAULT"])
    if MPI.COMM_WORLD.rank == 0:
        time.sleep(float(os.environ.get("IMPORT_TIME", 0)))
        sign = lambda data: data + hmac.digest(bytes.fromhex(os.environ["{KEY}"]), data, "sha256")
        with zmq.Context() as context, context.socket(zmq.PAIR) as sock:
            sock.bind(os.environ["{ADDRESS}"])
            frame = sock.recv()
            if frame == b"task":  # a poll is when a PAIR socket turns other callers away
                with sock.get_monitor_socket(zmq.EVENT_ACCEPTED) as callers:
                    mark("connected")
                    while not callers.poll(10): sock.poll(0)
                    assert not sock.poll(500)
                    sock.disable_monitor()
                mark("dropped")
                frame = sock.recv()
            assert frame == sign(frame[:-32]) and pickle.loads(frame[:-32]) is None
            if os.environ.get("ACK"): sock.send(sign(pickle.dumps("shutdown-ack", 2)))
    MPI.COMM_WORLD.barrier()
    """
SESSION = """
    class RemoteMpiCommSessionServer:
        @staticmethod
        def task_wrapper(task, *arguments): return task(*arguments)
    """
# Rank 1's task raises, and its server lives on. Rank 0's waits in a barrier, so its server aborts.
RAISES = """
    import contextlib, pickle, threading
    from mpi4py import MPI
    from tensorrt_llm.llmapi.mpi_session import RemoteMpiCommSessionServer as Server
    def build(has_room):
        if not has_room: raise MemoryError("no room for the KV cache")
    run = pickle.loads(pickle.dumps(Server.task_wrapper))
    with contextlib.suppress(MemoryError): run(build, me() == 0)
    if os.environ.get("GOES_ON"): run(build, True)
    MPI.COMM_WORLD.barrier()
    hang() if me() else MPI.COMM_WORLD.Abort(1)
    """


def start(box, name, task="", flags=LONG, server=SERVER, stdin=subprocess.DEVNULL, **env):
    if not box.has("tensorrt_llm"):
        (box.dir / "tensorrt_llm/llmapi").mkdir(parents=True)
        for module in ("leader", "worker"):
            box.write(server, f"tensorrt_llm/llmapi/mgmn_{module}_node.py")
        box.write(SESSION, "tensorrt_llm/llmapi/mpi_session.py")
    command = ["python", box.write(task, f"{name}.py")]
    env = {"HOME": str(box.dir), "NAME": name} | env
    return box.start(None, "--server", "trtllm", *flags, command=command, env=env, stdin=stdin)


def seen(box, name):
    return [json.loads((box.dir / f"env{name}{rank}").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("ack", ["", "1"])
def test_old_and_new_servers_stop_cleanly_and_get_their_environment(mpi, ack):
    job = start(mpi, "a", f"print(os.environ['{KEY}'])", ACK=ack, **{KEY: "inherited"})
    assert job.finish().expect(0).err == ""
    leader, follower = seen(mpi, "a")
    assert leader[KEY] == job.out.strip() and len(bytes.fromhex(leader[KEY])) == 32
    assert leader[ADDRESS].startswith("ipc://") and not {KEY, ADDRESS} & follower.keys()
    for rank, env in enumerate((leader, follower)):
        assert (env["TLLM_SPAWN_PROXY_PROCESS"], env["tllm_mpi_size"]) == ("1", "2")
        assert env[WORKSPACE] == f"{mpi.dir}/.cache/tensorrt_llm/flashinfer/rank-{rank}"
        assert env["TRTLLM_FLASHINFER_WORKSPACE_MANAGED"] == "1"


@pytest.mark.slow
def test_a_server_that_is_slow_to_import_is_waited_for(box):
    start(box, "a", IMPORT_TIME="6").finish().expect(0)


@pytest.mark.slow
def test_workspaces_are_locked_and_reused(box):
    first = start(box, "a", "await_file('enva0', 'enva1'); mark('up'); await_file('go')")
    box.marked("up")
    start(box, "b").finish()
    (box.dir / "go").touch()
    first.finish(), start(box, "c").finish()
    slots = ["".join(env[WORKSPACE][-1] for env in seen(box, name)) for name in "abc"]
    assert slots == ["01", "23", "01"]


@pytest.mark.parametrize(
    "own", [{WORKSPACE: "/mine"}, {"TRTLLM_FLASHINFER_WORKSPACE_PER_PROCESS": "0"}]
)
def test_the_users_own_choices_are_kept(box, own):
    start(box, "a", **own, **{ADDRESS: "ipc://@chosen-" + box.dir.name}).finish().expect(0)
    leader, _ = seen(box, "a")
    assert leader.get(WORKSPACE) == own.get(WORKSPACE) and "chosen" in leader[ADDRESS]
    assert "TRTLLM_FLASHINFER_WORKSPACE_MANAGED" not in leader


@pytest.mark.parametrize("ack", ["", "1"])
def test_a_stop_that_is_dropped_while_the_task_is_still_connected_is_sent_again(box, ack):
    task = f"""
        if os.fork(): await_file("connected"), sys.exit()
        import zmq
        with zmq.Context() as context, context.socket(zmq.PAIR) as sock:
            sock.connect(os.environ["{ADDRESS}"]), sock.send(b"task"), await_file("dropped")
        """
    start(box, "a", task, ACK=ack).finish().expect(0)
    assert box.has("dropped")


@pytest.mark.parametrize("shared", [False, True])
def test_each_rank_has_its_own_workspace_in_the_cache_folder(box, shared):
    root = f"{box.dir}/cache/flashinfer"
    inherited = {WORKSPACE: root} if shared else {}
    start(box, "a", TRTLLM_CACHE_DIR="~/cache/", **inherited).finish().expect(0)
    assert [env[WORKSPACE] for env in seen(box, "a")] == [f"{root}/rank-0", f"{root}/rank-1"]
    assert not box.has(".cache/tensorrt_llm")


@pytest.mark.parametrize(
    "unwritable", [{"HOME": "/proc/nowhere"}, {"TRTLLM_CACHE_DIR": "/proc/nowhere"}, {"HOME": ""}]
)
def test_workspaces_are_temporary_where_none_can_be_kept(box, unwritable):
    task = f"open(os.environ['{WORKSPACE}'] + '/kernel.cu', 'w').close()"
    (warning,) = start(box, "a", task, **unwritable).finish().expect(0).said
    assert "Set TRTLLM_CACHE_DIR" in warning
    folders = {Path(env[WORKSPACE]) for env in seen(box, "a")}
    assert [folder.parent for folder in folders] == [box.dir / "tmp"] * 2
    assert not any(folder.exists() for folder in folders)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_killed_rank_ends_the_job_without_the_shutdown_grace(box, rank):
    job = start(box, "a", "mark('up'), hang()", VICTIM=str(rank), FAULT="signal.raise_signal(9)")
    job.finish().expect(137, "rank-died", rank=rank)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_server_that_raises_and_stays_alive_ends_the_job(box, rank):
    flags = ("--stop-timeout", "5", "--shutdown-grace", "2", "--term-grace", "1")
    job = start(box, "a", "mark('up'), hang()", flags, VICTIM=str(rank), FAULT="1 / 0")
    cause = job.finish().expect(1, "rank-died", rank=rank).record["cause"]
    assert "ZeroDivisionError" in cause["detail"]


@pytest.mark.parametrize(("goes_on", "rank"), [("", 1), ("1", 0)])
def test_the_cause_is_the_rank_whose_latest_task_raised_and_not_the_abort(box, goes_on, rank):
    job = start(box, "a", "hang()", ("--term-grace", "1"), RAISES, GOES_ON=goes_on)
    cause = job.finish().expect(1, "rank-died", rank=rank).record["cause"]
    assert (
        ("no room for the KV cache" in cause["message"])
        == ("in build" in cause.get("detail", ""))
        == rank
    )


@pytest.mark.parametrize("sign", [("--progress-pattern", "^served"), ("--stall-file", "alive")])
def test_a_server_that_hangs_is_restarted(box, sign):
    task = """
        for _ in range(5): print("served"), open("alive", "a").write("."), time.sleep(0.3)
        while os.environ["RANKGUARD_ATTEMPT"] == "1": print("waiting"), time.sleep(0.3)
        """
    flags = "--stall-timeout", "3", "--stall-start-timeout", "80", "--max-restarts", "1", *sign
    job = start(box, "a", task, (*flags, "--term-grace", "1")).finish().expect(0)
    assert job.record["attempts"][0]["cause"]["kind"] == "stall"


def test_the_task_does_not_read_a_terminal(box):
    ours, theirs = os.openpty()
    job = start(box, "a", "print(repr(sys.stdin.read()))", stdin=theirs).finish().expect(0)
    os.close(ours), os.close(theirs)
    assert job.out == "''\n"
