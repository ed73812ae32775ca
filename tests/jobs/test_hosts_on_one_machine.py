"""One command on each host, where all the commands share a machine, as when people try it out."""

import json

from harness import free_port, until

SAVER = """
    signals, host = [], os.environ["HOST_NAME"]
    signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
    with open(f"agent.{host}", "w") as file: file.write(os.environ["_RANKGUARD_AGENT"])
    mark(f"up.{host}.{os.environ['RANKGUARD_ATTEMPT']}")
    while not (signals or os.path.exists("done")): time.sleep(0.02)
    if signals: time.sleep(1), mark(f"saved.{host}")
    """


def test_the_others_save_and_go_on_when_the_first_command_is_killed(box):
    endpoint = f"127.0.0.1:{free_port()}"
    flags = f"--nnodes 1:2 --nproc-per-node 1 --max-restarts 1 --rdzv-endpoint {endpoint}".split()
    command, jobs = ["python", box.write(SAVER)], {}
    for host in "ab":
        argv = ["rankguard", "--each", *flags, "--state-dir", host, *command]
        jobs[host] = box.spawn(argv, {"RANKGUARD_KEY": "k", "HOST_NAME": host})
        until(lambda: list(box.dir.glob("a/jobs/*.json")), "the first host's record")
    box.marked("up.a.1"), box.marked("up.b.1")
    assert box.read("agent.a") != box.read("agent.b")
    jobs["a"].process.kill()
    box.marked("saved.b"), box.marked("up.b.2")
    stop = box.call("rankguard", "stop", "--now", "--state-dir", "a")
    assert stop.code == 1 and "Another host may be taking over" in stop.err
    assert "killed before it could record its end" in stop.err
    (box.dir / "done").touch()
    assert jobs["b"].finish().code == 0
    jobs["a"].finish(linger=30)
    (record,) = box.dir.glob("b/jobs/*.json")
    assert json.loads(record.read_text())["status"] == "FINISHED"
