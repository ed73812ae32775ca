"""Schedulers and launchers that CI lacks. Scripts answer in their place, as their manuals show."""

import os
import re
import socket

import pytest

from rankguard_launcher.sites import launchline, placement, pmi, scheduler

WHO = ["sh", "-c", "echo $RANK/$WORLD_SIZE"]
PBS_JOB = """Job Id: 12[3].head
    resources_used.walltime = 98:30:00
    job_state = {}
    Resource_List.walltime = 100:00:00
    Variable_List = PBS_O_HOME=/home/a,"""
PBS_JOB += "\n\tMORE=variables," * 200
SGE_JOB = "job_number:   12\nhard resource_list:   {}\nenv_list:   A=b,h_rt=1"
SGE_QUEUE = "qname   all.q\ns_rt   INFINITY\nh_rt   {}"
FLUX = "Flux", "ƒ2ab", "FLUX_ENCLOSING_ID=ƒ2ab"
PBS = "PBS", "12[3].head", "PBS_JOBID=12[3].head"
LSF = "LSF", "12[3]", "LSB_JOBID=12 LSB_JOBINDEX=3"
SGE = "Grid Engine", "12.3", "JOB_ID=12 SGE_TASK_ID=3 SGE_JOB_SPOOL_DIR=. QUEUE=all.q"
TIMELEFT, QSTAT_F = "flux job timeleft", "qstat -f 12[3].head"
BJOBS = "bjobs -noheader -o stat time_left 12[3]"
QSTAT_J, QCONF = "qstat -j 12", f"qconf -sq all.q@{socket.gethostname()}"


def variables(text):
    return dict(pair.split("=") for pair in text.split())


def program(box, name, text):
    (box.dir / name).parent.mkdir(exist_ok=True)
    (box.dir / name).write_text(f"#!/bin/sh\n{text}\n")
    (box.dir / name).chmod(0o755)


def told(box, site, answers):
    """A job that runs until the hub has heard of its time limit, and what the hub heard."""
    (box.dir / "config").touch()
    for question, answer in answers.items():
        name, arguments = question.split(" ", 1)
        program(box, f"bin/{name}", f"[ \"$*\" = '{arguments}' ] && echo '{answer}'")
    # A margin past any limit gives a notice at once, and an unknown limit a warning.
    source = """
        while not (rankguard.should_stop() or "does nothing" in open("said").read()):
            time.sleep(0.01)
    """
    env = variables(site[2]) | {"PATH": f"{box.dir}/bin:{box.env['PATH']}"}
    with open(box.dir / "said", "w") as said:
        flags = "--each", "--exit-margin", "1000h"
        job = box.run(source, *flags, form="alone", env=env, stderr=said)
    trace = next(box.dir.glob("state/rankguard/jobs/*.trace")).read_text()
    return job, re.search(r'"answer": ?"?([^"}]*)', trace)[1]


@pytest.mark.parametrize(
    "site, answers",
    [
        (FLUX, {TIMELEFT: "5400"}),
        (PBS, {QSTAT_F: PBS_JOB.format("R")}),
        (LSF, {BJOBS: "RUN 1:30 L"}),
        (SGE, {QSTAT_J: SGE_JOB.format("h_rt=6000,s_rt=5400"), QCONF: SGE_QUEUE.format("2::")}),
        (SGE, {QSTAT_J: SGE_JOB.format("h_vmem=1G"), QCONF: SGE_QUEUE.format("1:30:0")}),
    ],
)
def test_the_job_has_its_schedulers_id_and_time_limit(box, site, answers):
    job, answer = told(box, site, answers)
    record = job.expect(0, "notice").record
    assert 5400 - job.seconds - 2 < float(answer) <= 5400
    assert (record["scheduler"], record["scheduler_job"], record["slurm_job"]) == (*site[:2], None)
    assert re.match(
        f"JOB +SCHEDULER .*\n\\S+ +{re.escape(site[1])} ", box.call("rankguard", "status").out
    )
    assert re.search(
        f"{site[0]} job +{re.escape(site[1])}", box.call("rankguard", "report", site[1]).out
    )


@pytest.mark.parametrize(
    "site, answers, why",
    [
        (FLUX, {TIMELEFT: "0"}, "is not running"),
        (PBS, {QSTAT_F: PBS_JOB.format("F")}, "is not running"),
        (PBS, {"qstat --other": ""}, "qstat did not answer"),
        (LSF, {BJOBS: "DONE -"}, "is not running"),
        (LSF, {BJOBS: "RUN 0:01 E"}, "estimated"),
        ((*SGE[:2], "JOB_ID=12 SGE_JOB_SPOOL_DIR=gone"), {}, "gone/config"),
    ],
)
def test_an_ended_job_or_a_guess_gives_no_notice(box, site, answers, why):
    job, answer = told(box, site, answers)
    assert why in answer and job.expect(0)


@pytest.mark.parametrize(
    "given, from_rank, expected",
    [
        ("JOB_ID=4", None, (None, None, None)),
        ("LSB_JOBID=4 LSB_JOBINDEX=0", None, (None, "LSF", "4")),
        ("PBS_JOBID=4 SLURM_JOB_ID=5", None, ("5", "Slurm", "5")),
        ("PBS_JOBID=4", "5", ("5", "Slurm", "5")),
    ],
)
def test_whose_job_it_is(monkeypatch, given, from_rank, expected):
    monkeypatch.setattr(os, "environ", variables(given))
    fields = scheduler.record_fields(from_rank)
    assert (fields["slurm_job"], fields["scheduler"], fields["scheduler_job"]) == expected


@pytest.mark.parametrize(
    "given",
    [
        "FLUX_TASK_RANK={0} FLUX_JOB_SIZE=2 FLUX_JOB_ID=ƒ2ab PALS_RANKID={0} PALS_APID=77",
        "JSM_NAMESPACE_RANK={0} JSM_NAMESPACE_SIZE=2 PMIX_RANK={0} PMIX_NAMESPACE=1 LSB_JOBID=4",
        "PALS_RANKID={0} PALS_APID=5e1f PMI_RANK={0} PMI_SIZE=2",
    ],
)
def test_ranks_find_each_other_inside(box, given):
    argv = "rankguard", "--each", "sh", "-c", "test $RANK/$WORLD_SIZE = 1/2 && exit 7; sleep 1000"
    jobs = [box.spawn(argv, variables(given.format(rank))) for rank in (0, 1)]
    for job in jobs:
        job.finish().expect(7, "task-failed", rank=1)


def test_a_job_of_its_own_or_within_a_rank_is_not_one_of_fluxs_ranks(box):
    given = "FLUX_TASK_RANK={} FLUX_JOB_SIZE=2 FLUX_JOB_ID=ƒ2ab"
    job = box.run(None, "--each", n=1, command=WHO, env=variables(given.format(1)))
    assert job.expect(0).out == "0/1\n"
    argv = "rankguard", "--each", "rankguard", "--each", *WHO
    jobs = [box.spawn(argv, variables(given.format(rank))) for rank in (0, 1)]
    assert [job.finish().out for job in jobs] == ["0/1\n"] * 2


@pytest.mark.parametrize(
    "kvs, given, differs",
    [
        ("ƒ2ab", "PMI_RANK=0 PMI_SIZE=2 FLUX_ENCLOSING_ID={}", True),
        ("kvs_41_0", "PMI_RANK=0 PMI_SIZE=2 I_MPI_HYDRA_UUID={}", True),
        ("kvs_41_0_93_a", "PMI_RANK=0 PMI_SIZE=2 I_MPI_HYDRA_UUID={0} FLUX_JOB_ID={0}", False),
        (
            "",
            "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 JSM_NAMESPACE_SIZE=2 LSB_JOBID={}",
            True,
        ),
        ("", "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 LSB_JOBID={}", False),
    ],
)
def test_a_launchs_name_has_what_its_own_launcher_gives_every_rank(
    monkeypatch, kvs, given, differs
):
    monkeypatch.setattr(pmi, "_kvs_name", lambda: kvs)
    launches = [variables(given.format(number)) for number in (1, 2)]
    first, second = (pmi.launch_name(placement.detect(env), env) for env in launches)
    assert (first != second) == differs


def test_in_front_of_pals_which_tells_no_size_and_would_copy_our_python(box):
    ranks = 'for r in 0 1; do PALS_RANKID=$r PALS_APID=5e1f "$@" & done; wait'
    program(box, "pals/mpiexec", f'[ "$PALS_TRANSFER" = 0 ] || exit 9; shift 7; {ranks}')
    line = ["pals/mpiexec", "-n", "2", "--depth", "8", "--cpu-bind", "depth", "--line-buffer"]
    job = box.call("rankguard", "--each", *line, *WHO)
    assert sorted(job.expect(0).out.split()) == ["0/2", "1/2"]


def test_intels_options_are_known():
    line = launchline.parse(["mpirun", "-gtool", "true", "-print-rank-map", "true", "a"])
    assert line.command == ["true", "a"]
