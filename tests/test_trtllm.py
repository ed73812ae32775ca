"""--server trtllm, against a small MPI server that speaks TensorRT-LLM's stop protocol."""

import json

import pytest

from harness import LONG

KEY, ADDRESS = "TLLM_SPAWN_PROXY_PROCESS_IPC_HMAC_KEY", "TLLM_SPAWN_PROXY_PROCESS_IPC_ADDR"
WORKSPACE = "FLASHINFER_WORKSPACE_BASE"
SERVER = f"""
    import hmac, json, pickle, zmq
    from mpi4py import MPI
    json.dump(dict(os.environ), open(f"env{{os.environ['NAME']}}{{MPI.COMM_WORLD.rank}}", "w"))
    if MPI.COMM_WORLD.rank == 0:
        time.sleep(float(os.environ.get("IMPORT_TIME", 0)))
        sign = lambda data: data + hmac.digest(bytes.fromhex(os.environ["{KEY}"]), data, "sha256")
        with zmq.Context() as context, context.socket(zmq.PAIR) as sock:
            sock.bind(os.environ["{ADDRESS}"])
            frame = sock.recv()
            assert frame == sign(frame[:-32]) and pickle.loads(frame[:-32]) is None
            if os.environ.get("ACK"): sock.send(sign(pickle.dumps("shutdown-ack", 2)))
    MPI.COMM_WORLD.barrier()
    """


def start(box, name, task="", **env):
    if not box.has("tensorrt_llm"):
        (box.dir / "tensorrt_llm/llmapi").mkdir(parents=True)
        for module in ("leader", "worker"):
            box.write(SERVER, f"tensorrt_llm/llmapi/mgmn_{module}_node.py")
    command = ["python", box.write(task, f"{name}.py")]
    env |= {"HOME": str(box.dir), "NAME": name}
    return box.start(None, "--server", "trtllm", *LONG, command=command, env=env)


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


def test_a_server_that_is_slow_to_import_is_waited_for(box):
    start(box, "a", IMPORT_TIME="6").finish().expect(0)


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
