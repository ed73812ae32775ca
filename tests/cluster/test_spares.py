"""Leaving a bad node behind, on a real three-node Slurm cluster."""

import pytest

from harness import ROOT, mpirun, until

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
    assert "no restart: node2 was lost (no word" in (box.dir / "output").read_text()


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


def test_on_exit_runs_when_the_host_in_front_is_lost(box, lab):
    hook = """--on-exit 'echo $RANKGUARD_EXIT_CODE $(hostname) >>told'"""
    job, _ = submit(box, lab, f"{hook} srun -N2 python {box.write(WRITER)}")
    until(lambda: "1 node2" in written(box))
    lose(box, lab, "node1", "crash")
    until(lambda: box.has("told") and not job.survivors())
    assert (box.dir / "told").read_text() == "122 node2\n"


def test_after_a_lost_node_the_weights_are_those_of_an_undisturbed_run(box, lab):
    command = ["python", f"{ROOT}/scripts/benchmarks/resumer.py", "--steps=100", "--save-every=7"]
    undisturbed = box.run(None, "--each", "--state-dir=off", command=[*command, "--pause=0"]).out
    (box.dir / "checkpoint").unlink()
    job, _ = submit(box, lab, f"--peer-timeout 6 --warm srun -N2 {' '.join(command)}")
    until(lambda: box.has("checkpoint"))
    lab.do("partition", "node2")
    assert finished(box, job) == (0, [(["node1", "node2"], []), (["node1", "node3"], ["node2"])])
    assert undisturbed in (box.dir / "output").read_text() and undisturbed.startswith("weights ")
