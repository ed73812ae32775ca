"""GPU jobs on a real Slurm cluster, with its fake GRES and the GPUs of fake_gpus.py."""

import shutil

import pytest

from each_host import Hosts
from fake_gpus import IN_A_RANK
from harness import AS_TYPED, ROOT, until, venv

# On node2 a GPU fails, and rank 0 on node1 is the first to die of it.
FALLS_OFF = """
    if FIRST and os.uname().nodename == "node2" and os.environ["LOCAL_RANK"] == "0":
        await_file("go"), xid(1, 79), put("1.lost", 1), mark("fell")
    if FIRST: await_file("fell"), sys.exit(1) if me() == 0 else hang()
    """


def history(box, job):
    until(lambda: box.records() and job.record["finished_at"], "the record")
    until(lambda: not job.survivors(), "every process to go")
    return [(sorted(one["hosts"]), one["excluded"]) for one in job.record["attempts"]]


def fall(box, nodes):
    nodes["node2"].await_reading(), (box.dir / "go").touch()


def test_a_faulty_host_is_left_at_once_and_so_is_a_faulty_spare(box, labs, gpus):
    lab = labs(nodes=4, gpus=2)
    nodes = {name: gpus.of_host(name) for name in lab.nodes}
    nodes["node3"].put("1.repair", 1)  # which a check of one task's GPU would miss
    line = (
        f"rankguard --each --max-restarts 1 srun -N2 -n4 python {box.write(IN_A_RANK + FALLS_OFF)}"
    )
    job, _ = lab.submit(box, line, "-N4", "--ntasks-per-node=2", "--gpus-per-task=1")
    fall(box, nodes)
    assert history(box, job) == [(["node1", "node2"], []), (["node1", "node4"], ["node2", "node3"])]
    output = box.read("output")
    assert "the spare node3 is not used: GPU 1 needs to be reset" in output
    assert "node2 has a hardware fault: GPU 1 fell off the bus (Xid 79); node4 takes" in output
    assert output.count("LOCAL_RANK is 1, but Slurm shows this task only 1 of") == 1
    rows = box.call("rankguard", "report", "--hosts").out
    assert "node2" in rows and "node1" not in rows
    assert "node3 was refused as a spare, 1 time: GPU 1 needs to be reset" in rows
    assert "node3: GPU 1 needs to be reset" in box.call("rankguard", "report").out


def test_with_no_spare_the_job_tries_the_host_again(box, lab, gpus):
    nodes = {name: gpus.of_host(name) for name in lab.nodes}
    line = f"rankguard --each --max-restarts 1 srun python {box.write(IN_A_RANK + FALLS_OFF)}"
    job, _ = lab.submit(box, line, "-N2")
    fall(box, nodes)
    assert history(box, job) == [(["node1", "node2"], [])] * 2 and job.record["exit_code"] == 0
    assert "there is no spare host, so the job tries node2 again" in box.read("output")


def test_but_not_if_it_can_go_back_into_the_queue(box, lab, gpus):
    nodes = {name: gpus.of_host(name) for name in lab.nodes}
    source = box.write(IN_A_RANK + FALLS_OFF)
    line = f"rankguard --each --max-restarts 9 --requeue 1 srun python {source}"
    job, job_id = lab.submit(box, line, "-N2")
    nodes["node2"].await_reading(), nodes["node2"].put("0.repair", 1), fall(box, nodes)
    assert history(box, job) == [(["node1", "node2"], [])]
    assert "will not run on node2 again" in box.read("output")
    lab.do("run", "scancel", job_id)


def test_a_waiting_spare_is_checked_too(box, labs, gpus):
    lab = labs(nodes=4, gpus=2)
    nodes = {name: gpus.of_host(name) for name in lab.nodes}
    hosts = Hosts(box, lab, "--nnodes 2 --max-restarts 1", IN_A_RANK + FALLS_OFF).start(1, 2)
    for number in 3, 4:
        hosts.start(number, flags="--spare")
        status = "run", "env", f"XDG_STATE_HOME={box.dir}/state", venv("mpich") / "rankguard"
        until(lambda n=number, argv=status: f"node{n}" in lab.do(*argv, "status"), "the spare")
    nodes["node3"].put("0.lost", 1), fall(box, nodes)
    assert hosts.codes() == [0] * 4
    assert history(box, hosts.jobs[1])[1] == (["node1", "node4"], ["node2", "node3"])
    assert "the spare node3 is not used: GPU 0 fell off the bus" in hosts.jobs[1].err


@pytest.mark.parametrize(
    ("options", "probed", "is_warned"),
    [
        ("--gpus-per-task=1", {"0", "1"}, True),
        ("--gres=gpu:2 --gpu-bind=map_gpu:1,0", {"0", "1"}, True),
        ("--gpus-per-node=2", {"0,1"}, False),
    ],
)
def test_the_probe_covers_every_gpu_of_the_job(box, labs, options, probed, is_warned):
    source = f"await_file(*{[f'probed.{name}' for name in probed]})"
    flags = "--each", "--probe", "echo >>probed.$CUDA_VISIBLE_DEVICES"
    srun = "-N1", "-n2", *options.split()
    job = labs(nodes=4, gpus=2).start(box, source, *flags, form="front", srun=srun).finish()
    assert [box.read(f"probed.{name}") for name in probed] == ["\n"] * len(probed)
    assert ("--gpus-per-node" in job.expect(0).err) == is_warned


# As pyxis does, it takes its own options, and runs each task among other files with another PATH.
PYXIS = """#!/bin/bash
    while [[ $1 == -* ]]; do
        case $1 in
            --container-image=*) image=${{1#*=}} ;;
            --container-image) image=$2; shift ;;
            --container-mounts) mounted=1; shift ;;
            --*container-*) ;;
            *) options+=("$1") ;;
        esac
        shift
    done
    exec {srun} "${{options[@]}}" unshare --mount sh -c '
        [ "$1" ] || mount -t tmpfs none {host} && export PATH=$0:/usr/bin:/bin && shift && exec "$@"
    ' "$image" "$mounted" "$@"
    """


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ("--container-image {has_it} --no-container-mount-home", 7),
        ("--container-image=/nowhere --container-mounts /a:/a", 7),
        ("--container-image=/nowhere", 125),
    ],
)
def test_in_front_of_pyxis(box, lab, options, code):
    fake = box.dir / box.write(PYXIS.format(srun=shutil.which("srun"), host=venv("mpich")), "srun")
    fake.write_text(fake.read_text().strip()), fake.chmod(0o755)
    options = options.format(has_it=ROOT / ".venvs/system/bin").split()
    program = "sh", "-c", "test $SLURM_PROCID = 3 && exit 7; exec sleep 999"
    job = lab.spawn(box, "rankguard", fake, "-N2", "-n4", *options, *program, env=AS_TYPED).finish()
    job.expect(code, "task-failed" if code == 7 else "setup-failed")
    assert ("Install rankguard in the image" in job.err) == (code == 125)
