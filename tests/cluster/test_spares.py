"""Leaving a bad node behind, on a real three-node Slurm cluster."""

import re

import pytest

from harness import AS_TYPED, ROOT, mpirun, until

FLAGS = "--each --max-restarts 3 --peer-timeout 3 --term-grace 1"
# Once every rank has printed, the first attempt writes until it is ended.
WRITER = """
    attempt, host = os.environ["RANKGUARD_ATTEMPT"], os.uname().nodename
    print("try", attempt, "of", os.environ["WORLD_SIZE"], flush=True)
    meet()
    while True:
        with open("writes", "a") as file: file.write(f"{attempt} {host}\\n")
        if attempt != "1": break
        time.sleep(0.02)
    """


def submit(box, lab, line, nodes=3):
    return lab.submit(box, f"exec rankguard {FLAGS} {line}", f"-N{nodes}", "--no-kill")


def written(box):
    return (box.dir / "writes").read_text().splitlines() if box.has("writes") else []


def finished(box, job):
    until(lambda: box.records() and job.record["finished_at"], "the record")
    until(lambda: not job.survivors(), "every process to go")
    attempts = job.record["attempts"]
    return job.record["exit_code"], [(sorted(one["hosts"]), one["excluded"]) for one in attempts]


def lose(box, lab, node, how="partition"):
    until(lambda: f"1 {node}" in written(box), f"a rank on {node}")
    lab.do(how, node)


@pytest.mark.parametrize("how", ["partition", "crash"])
def test_a_spare_takes_a_lost_nodes_place_once_its_ranks_have_ended(box, lab, how):
    job, _ = submit(box, lab, f"srun -O -N2 -n4 -o log.%t python {box.write(WRITER)}")
    lose(box, lab, "node2", how)
    assert finished(box, job) == (0, [(["node1", "node2"], []), (["node1", "node3"], ["node2"])])
    assert job.record["attempts"][0]["cause"]["host"] == "node2"
    attempts = [line[0] for line in written(box)]
    assert attempts == sorted(attempts), "an old rank wrote beside a new one"
    assert (box.dir / "log.0").read_text() == "try 1 of 4\ntry 2 of 4\n"


def test_the_same_if_its_peers_fail_of_it_before_the_peer_timeout(box, lab):
    source = WRITER + '    if host == "node1" and os.path.exists("cut"): sys.exit(1)\n'
    line = f"--peer-timeout 10 --stop-timeout 5 srun -N2 python {box.write(source)}"
    job, _ = submit(box, lab, line)
    lose(box, lab, "node2"), (box.dir / "cut").touch()
    assert finished(box, job) == (0, [(["node1", "node2"], []), (["node1", "node3"], ["node2"])])
    attempts = [line[0] for line in written(box)]
    assert attempts == sorted(attempts), "an old rank wrote beside a new one"


@pytest.mark.parametrize("hosts", ["", "--hostfile hosts"])
def test_the_same_for_mpirun(mpi, lab, hosts):
    entry = "node{}:1\n" if mpi.build == "mpich" else "node{} slots=1\n"
    (mpi.dir / "hosts").write_text("".join(map(entry.format, (1, 2, 3))))
    job, _ = submit(
        mpi, lab, f"{' '.join(mpirun(mpi.build))} {hosts} -n 2 python {mpi.write(WRITER)}"
    )
    lose(mpi, lab, "node2")
    until(lambda: "2 node3" in written(mpi), "the spare")
    lab.do("heal", "node2")  # Open MPI's daemon there waits for that
    assert finished(mpi, job) == (0, [(["node1", "node2"], []), (["node1", "node3"], ["node2"])])


def test_with_no_spare_it_ends_at_once_and_says_why(box, lab):
    job, _ = submit(box, lab, f"srun -N2 python {box.write(WRITER)}", nodes=2)
    lose(box, lab, "node2")
    assert finished(box, job) == (122, [(["node1", "node2"], [])])
    assert "no restart: node2 was lost (no answer" in (box.dir / "output").read_text()


def test_or_goes_on_with_fewer(box, lab):
    job, _ = submit(box, lab, f"--min-nodes 2 srun -O -n6 python {box.write(WRITER)}")
    lose(box, lab, "node2")
    assert finished(box, job)[1][1] == (["node1", "node3"], ["node2"])
    assert (box.dir / "output").read_text().count("try 2 of 4") == 4


def test_a_spare_that_fails_the_probe_is_passed_over(box, lab):
    probe = "--probe 'test $(hostname) = node3' --probe-interval 2 --probe-retries 1"
    job, _ = submit(box, lab, f"{probe} srun -N1 python {box.write(WRITER)}")
    assert finished(box, job) == (0, [(["node1"], []), (["node3"], ["node1", "node2"])])
    assert (
        "the spare node2 is not used: the probe exited with 1" in (box.dir / "output").read_text()
    )


@pytest.mark.parametrize("warm", ["", "--warm"])
def test_a_node_that_is_first_twice_running_is_left(box, lab, warm):
    job, _ = submit(box, lab, f"{warm} srun -N2 sh -c 'test $(hostname) != node2'")
    code, attempts = finished(box, job)
    assert code == 0 and [excluded for _, excluded in attempts] == [[], [], ["node2"]]


def test_a_requeue_keeps_off_the_bad_node(box, labs):
    lab = labs(nodes=4)
    source = """
        os.uname().nodename == "node2" and sys.exit(1)
        os.uname().nodename == "node3" and mark("up")
        while not rankguard.should_stop(): time.sleep(0.01)
        """
    line = f"exec rankguard {FLAGS} --requeue 1 srun -N2 python {box.write(source)}"
    job, job_id = lab.submit(box, line, "-N3", "--exclude=node4")
    box.marked("up")
    lab.do("run", "scancel", "--batch", "--signal=USR1", job_id)
    assert lab.await_end(job_id) == "PENDING"
    until(lambda: not job.survivors())
    assert lab.field(job_id, "ExcNodeList") == "node4,node2", (box.dir / "output").read_text()


def test_inside_srun_there_is_no_new_step(box, lab):
    script = "echo $SLURM_STEP_ID; test $RANK$RANKGUARD_ATTEMPT != 21"
    job = lab.spawn(
        box, "srun", "-N3", "rankguard", "--each", "--max-restarts=1", "sh", "-c", script
    )
    assert len(job.finish().expect(0).record["attempts"]) == 2 and set(job.out.split()) == {"0"}


def test_on_exit_runs_when_the_host_in_front_is_lost(box, labs):
    lab = labs(conf="SlurmdTimeout=10")
    hook = """--on-exit 'echo $RANKGUARD_EXIT_CODE $(hostname) >>told'"""
    job, _ = submit(box, lab, f"{hook} srun -N2 python {box.write(WRITER)}")
    until(lambda: "1 node2" in written(box))
    lose(box, lab, "node1", "crash")
    until(lambda: box.has("told") and not job.survivors())
    assert (box.dir / "told").read_text() == "122 node2\n"


@pytest.mark.long
def test_after_a_lost_node_the_weights_are_those_of_an_undisturbed_run(box, lab):
    command = ["python", f"{ROOT}/scripts/benchmarks/resumer.py", "--steps=100", "--save-every=7"]
    undisturbed = box.run(None, "--each", "--state-dir=off", command=[*command, "--pause=0"]).out
    (box.dir / "checkpoint").unlink()
    job, _ = submit(box, lab, f"--peer-timeout 6 --warm srun -N2 {' '.join(command)}")
    until(lambda: box.has("checkpoint"))
    lab.do("partition", "node2")
    assert finished(box, job) == (0, [(["node1", "node2"], []), (["node1", "node3"], ["node2"])])
    assert undisturbed in (box.dir / "output").read_text() and undisturbed.startswith("weights ")


def test_an_exported_master_addr_follows_rank_0(box, labs):
    lab = labs(nodes=4)
    source = """
        os.uname().nodename == "node2" and sys.exit(1)
        log(os.environ["MASTER_ADDR"])
        """
    line = f"exec rankguard --max-restarts 2 srun -N2 -x node1 python {box.write(source)}"
    job, _ = lab.submit(box, f"export MASTER_ADDR=node2\n{line}", "-N4", env=AS_TYPED)
    assert finished(box, job)[1][2] == (["node3", "node4"], ["node2"])
    first = job.record["attempts"][2]["hosts"][0]
    assert box.read("log1").split()[-1] == box.read("log0").strip() == f"10.77.0.{first[-1]}"


def test_an_error_that_follows_its_rank_costs_one_swap_and_blames_no_host(box, labs):
    lab = labs(nodes=4)
    source = "if me() == 1: raise ValueError(f'bad batch {os.getpid()}')\nhang()"
    job, _ = submit(box, lab, f"--max-restarts 5 srun -N2 python {box.write(source)}", nodes=4)
    code, attempts = finished(box, job)
    assert code == 1 and [hosts[1] for hosts, _ in attempts] == ["node2"] * 2 + ["node3"] * 4
    assert attempts[-1][1] == [] and "has followed rank 1 over node2, node3" in box.read("output")
    assert "the restarts have run out (--max-restarts allows 5)" in box.read("output")
    assert "no job failed because of a host" in box.call("rankguard", "report", "--hosts").out


def test_status_and_report_tell_of_earlier_attempts_while_the_job_runs(box, lab):
    source = 'os.uname().nodename == "node2" and sys.exit(4)\nmark(os.uname().nodename), hang()'
    job, job_id = submit(box, lab, f"srun -N2 python {box.write(source)}")
    box.marked("node3")
    for verb in ("status", "report"):
        out = lab.spawn(box, "rankguard", verb).finish().out
        assert "attempt 3 is running, without node2" in out
        assert out.count("task-failed: rank 1 on node2: exited with 4") == 2
    lab.do("run", "scancel", job_id), finished(box, job)
    assert job.record["cause"]["message"].endswith("Slurm sent it, as for scancel")


@pytest.mark.parametrize("way", ["spare", "shrink"])
@pytest.mark.parametrize(
    "option", ["--gpus=6", pytest.param("--exclusive", marks=pytest.mark.repeat)]
)
def test_the_manuals_recipe_works_with_a_scripts_usual_options(box, labs, option, way):
    lab = labs(gpus=2)
    script = re.search(r"```bash\n(.*?)```", (ROOT / "docs/pytorch.md").read_text(), re.S)[1]
    hosts = 2 if way == "spare" else 3
    sizes = {"nodes=9": "nodes=3", "nodes=8": f"nodes={hosts}", "node=8": "node=2"}
    sizes["--gpus-per-node=2"] = "--gpus-per-node=2" * ("gpus" not in option)
    sizes |= {"ntasks=64": f"ntasks={2 * hosts}" + f" --gpus={2 * hosts}" * ("gpus" in option)}
    for old, new in sizes.items():
        script = script.replace(old, new)
    source = """
        os.uname().nodename == "node2" and sys.exit(1)
        log(os.environ.get("CUDA_VISIBLE_DEVICES"))
        """
    box.write(source, "train.py")
    job, _ = lab.submit(box, script, option, env=AS_TYPED | {"RANKGUARD_MIN_NODES": "2"})
    code, attempts = finished(box, job)
    assert (code, attempts[-1]) == (0, (["node1", "node3"], ["node2"])), box.read("output")
    assert box.read("log3").split()[-1] == "0,1"


def test_a_loopback_endpoint_is_refused_at_once_on_several_nodes(box, lab):
    line = "srun -N2 rankguard-torchrun --nnodes 2 --rdzv-endpoint 127.0.0.1:29500 task.py"
    job = lab.spawn(box, *line.split(), env=AS_TYPED).finish()
    assert job.code == 2 and "127.0.0.1 is a loopback address" in job.err
