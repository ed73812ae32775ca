"""The command line and the variables."""

import math
import re
import subprocess
import sys

import pytest

from harness import ROOT
from rankguard_launcher import __version__
from rankguard_launcher.commands import flags, options
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sites import launchline, placement


def split(words):
    line = launchline.parse(words)
    options = [word for option in line.options for word in option.words]
    return [*line.wrappers, line.launcher, *options], line.command


def read(environ=None, **flags):
    return options.read(flags, environ or {})


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *[("90", 90), ("2.5", 2.5), ("90s", 90), ("5m", 300), ("1h30m", 5400), (" 1H30M\r", 5400)],
        *[("5:00", 300), ("01:30:00", 5400), ("1-00:00:00", 86400), ("OFF", math.inf), (" ", 600)],
    ],
)
def test_durations(text, seconds):
    assert read(checkpoint_timeout=text).settings.checkpoint_timeout == seconds


@pytest.mark.parametrize(
    "text",
    ["0", "-1", "nan", "inf", "1e3", "5ms", "1,5", "m", "0:00", "5:99", "٣", "9" * 400, "off"],
)
def test_a_bad_duration_names_its_setting(text):
    with pytest.raises(Refusal, match="RANKGUARD_STOP_TIMEOUT"):
        read({"RANKGUARD_STOP_TIMEOUT": text})


def test_a_flag_beats_the_variable_which_beats_the_alias():
    environ = {"TLLM_LLMAPI_LAUNCH_STOP_TIMEOUT": "3", "RANKGUARD_STOP_TIMEOUT": ""}
    assert read(environ).settings.stop_timeout == 3
    environ["RANKGUARD_STOP_TIMEOUT"] = "2"
    assert read(environ).settings.stop_timeout == 2
    assert read(environ, stop_timeout="1").settings.stop_timeout == 1


@pytest.mark.parametrize(
    ("environ", "flags", "serve", "each"),
    [
        ({}, {}, False, False),
        ({"RANKGUARD_SERVE": "1"}, {}, True, False),
        ({"RANKGUARD_SERVE": "1"}, {"each": "on"}, False, True),
        ({"RANKGUARD_SERVE": "1", "RANKGUARD_EACH": "1"}, {}, False, True),
        ({"RANKGUARD_EACH": "1"}, {"serve": "on"}, True, False),
        *(({}, {name: "x"}, True, False) for name in ("leader", "follower", "stop_helper")),
        ({}, {"hold": "on"}, True, False),
        ({}, {"server": "trtllm"}, True, False),
    ],
)
def test_which_kind_of_job_is_asked_for(environ, flags, serve, each):
    settings = read(environ, **flags).settings
    assert (settings.serve, settings.each) == (serve, each)


def test_a_bad_shutdown_grace_is_forgiven_only_in_the_environment():
    reading = read({"TLLM_MGMN_SHUTDOWN_GRACE_SECONDS": "soon"})
    assert reading.settings.shutdown_grace == 60 and "soon" in reading.warnings[0]
    with pytest.raises(Refusal, match="--shutdown-grace"):
        read(shutdown_grace="soon")


def test_an_unknown_variable_suggests_the_nearest():
    assert "RANKGUARD_STALL_TIMEOUT?" in read({"RANKGUARD_STAL_TIMEOUT": "1"}).warnings[0]


def test_the_manuals_table_of_settings_is_the_codes():
    subprocess.run([sys.executable, ROOT / "scripts/settings-page", "--check"], check=True)


def test_doctors_help_lists_only_its_own_flags(box):
    flags = re.findall(r"^  (?:-h, )?(--[a-z-]+)", box.call("rankguard", "doctor", "-h").out, re.M)
    assert flags == ["--config", "--state-dir", "--json", "--help"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--term-grace 0 touch ran", "--term-grace"),
        ("--exit-after 30 touch ran", "30m"),
        ("--leader ' touch ran", "--leader"),
        ("--notice-signal KILL touch ran", "--notice-signal"),
        ("--stop-timout 1 touch ran", "--stop-timeout"),
        ("--stall-timeout automatic touch ran", "--stall-timeout"),
        ("--progress-pattern (loss touch ran", "regular expression"),
        ("--show-ranks 7-4 touch ran", "0,4-7"),
        ("--show-ranks 0,,1 touch ran", "0,4-7"),
        ("--serve --nproc-per-node 2 touch ran", "a served job needs MPI"),
        ("--serve --each touch ran", "drop one"),
        ("--each --nnodes 2 touch ran", "need --rdzv-endpoint"),
        ("--each --nnodes 2 --node-rank 2 touch ran", "below 2"),
        ("--each --nproc-per-node 2 srun touch ran", "and so does srun"),
        ("--rdzv-endpoint tcp://a:1 touch ran", "HOST:PORT"),
        ("--rdzv-endpoint a:0 touch ran", "HOST:PORT"),
        ("-n 0 touch ran", "-n"),
        ("-n two touch ran", "from 1 to 4096, and not 'two'"),
        ("-n", "-n needs a value"),
        ("--stall-timout 5 touch ran", "Did you mean --stall-timeout"),
        ("--stall-t 5 touch ran", "no flag --stall-t. Did you mean --stall-timeout?"),
        ("-x touch ran", "no flag -x"),
        ("--each=maybe touch ran", "bad value 'maybe' for --each"),
        ("--log-dir --label touch ran", "--log-dir needs a value"),
        ("--report -- touch ran", "--report needs a value"),
        ("-np 2 touch ran", "no flag -np. Did you mean -n?"),
        ("-stall-timeout 5 touch ran", "Did you mean --stall-timeout?"),
        ("--json status", "meant for status, put it after"),
        ("report --html --json", "path before --json.\nrankguard: See rankguard report --help"),
        ("doctor -n 0", "-n needs a number"),
        ("doctor touch ran", "no command: touch"),
        ("doctor --interface lo", "that other hosts can reach"),
        ("mpiexec -n 1 --stall-timeout 5m touch ran", "put it before mpiexec"),
        ("srun --each touch ran", "put it before srun"),
        ("-n 2", "no command"),
        ("-n 2 mpirun touch ran", "-n starts ranks"),
        ("--interface nowhere0 touch ran", "nowhere0"),
        ("srun --novel touch ran", "--novel ... -- COMMAND"),
        ("mpirun -n 1 : -n 1 touch ran", "one command"),
        ("mpiexec -n 1 touch ran : -n 1 touch ran", "one command"),
        ("mpirun -n 1 -- touch ran : -n 1 touch ran", "one command"),
        ("srun -n1 touch ran : -n1 touch ran", "one command"),
        ("srun --multi ran", "one command"),
        ("mpiexec -configfile=ran touch ran", "one command"),
        ("srun --novel touch ran -- x", "--novel=VALUE"),
        ("srun --novel /only/on/nodes -- x", "--novel=VALUE"),
        ("mpirun --novel 1 touch ran -- x", "--novel ... -- COMMAND"),
        ("srun --bcast touch ran", "would copy rankguard"),
        ("-n 2 env A=1 mpirun touch ran", "-n starts ranks"),
        ("flux run -n 2 touch ran", "ranks that flux run starts"),
        ("--each time jsrun -n 2 touch ran", "ranks that jsrun starts"),
    ],
)
def test_bad_usage_exits_2_before_anything_runs(box, line, said):
    job = box.call("rankguard", *line.split())
    assert job.code == 2 and said in job.err and not box.has("ran") and not box.records()
    assert job.said == job.err.splitlines()


@pytest.mark.parametrize(
    ("line", "given", "command"),
    [
        ("-n4 --each a --serve -n 2", {"count": "4", "each": "on"}, "a --serve -n 2"),
        ("--probe=a=b --report=--each -- -a --", {"probe": "a=b", "report": "--each"}, "-a --"),
        ("--report a --report= -", {"report": ""}, "-"),
        ("--label=off --progress-pattern --x a", {"label": "off", "progress_pattern": "--x"}, "a"),
    ],
)
def test_our_flags_end_where_the_command_begins(line, given, command):
    assert flags.split(line.split()) == (given, command.split())


def test_a_mistyped_subcommand_leaves_no_record_unless_it_is_a_program(box):
    job = box.call("rankguard", "stauts")
    assert job.code == 127 and "Did you mean rankguard status?" in job.err and not box.records()
    (box.dir / box.write("#!/bin/sh\nexit 7\n", "stauts")).chmod(0o755)
    assert box.call("rankguard", "stauts", env={"PATH": f"{box.dir}:{box.env['PATH']}"}).code == 7


def test_help_and_version(box):
    assert "--stall-timeout TIME" in box.call("rankguard", "--help").out
    assert box.call("rankguard", "--version").out == f"rankguard {__version__}\n"


@pytest.mark.parametrize(
    "launcher",
    [
        "srun",
        "srun -N2 -n 4 --mpi=pmix -K -l",
        "srun --ntasks 4 --ntasks-per-n 2 --exclusive --kill-on-bad-exit=1",
        "srun -lun 4 -K1 -J python -o -",
        "srun --novel=1 --unheard-of -n 2",
        "/opt/bin/mpirun -np 4 --mca btl self -x A --bind-to core --oversubscribe",
        "mpiexec.hydra -genv A b -genv A=b -ppn 2 -l",
        "mpiexec -genv=A b -genv=A=b -env=A b -genvlist=A -profile -nameserver h:1",
        "mpirun --tmpdir D --mca=btl self -d --dvm file:x --append-env A[:] b",
        "srun --accel-bind g --whole",
        "env -u A B=1 timeout -s INT 1h time -p mpirun -n 2",
    ],
)
@pytest.mark.parametrize("dashes", [[], ["--"]])
def test_launch_lines_are_split(launcher, dashes):
    command = ["python", "task.py", "-n", "3"]
    assert split(launcher.split() + dashes + command) == (launcher.split(), command)


def test_dashes_belong_to_the_command_once_it_has_begun_and_settle_unknown_options():
    assert split(["srun", "git", "--", "x"]) == (["srun"], ["git", "--", "x"])
    assert split(["srun", "--novel", "1", "--", "x"]) == (["srun", "--novel=1"], ["x"])
    assert split(["mpirun", "-novel", "1", "--", "x"]) == (["mpirun", "-novel", "1"], ["x"])


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ("SLURM_PROCID=0 SLURM_NTASKS=6", (0, 1)),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=6 SLURM_STEP_ID=4294967290", (0, 1)),
        ("SLURM_PROCID=4 SLURM_STEP_NUM_TASKS=6 SLURM_STEP_ID=0", (4, 6)),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_STEP_ID=0 PMI_RANK=5 PMI_SIZE=6", (5, 6)),
    ],
)
def test_which_rank_am_i(variables, place):
    assert placement.detect(dict(pair.split("=") for pair in variables.split()))[:2] == place
