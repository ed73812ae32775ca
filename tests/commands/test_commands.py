"""status, stacks, stop, report and doctor."""

import copy
import json
import os
import pty
import signal

import pytest

from harness import ROOT, until
from rankguard_launcher.commands import jobs
from rankguard_launcher.commands.ranks import show_ranks
from rankguard_launcher.commands.report import report
from rankguard_launcher.commands.status import status
from rankguard_launcher.model.text import Refusal
from rankguard_launcher.sinks import store
from rankguard_launcher.sites import tickets

LIVE = """
    def odd_one_out(): await_file("go")
    def work():
        with rankguard.phase("tr\\x1bain"):
            rankguard.should_stop(7), mark(f"up{me()}")
            odd_one_out() if me() == 2 else await_file("go")
    rankguard.connect().run(work)
    """


def live(box):
    job = box.start(LIVE, n=4)
    for rank in range(4):
        box.marked(f"up{rank}")
    return job


def test_status_and_stacks_look_in_without_disturbing(box):
    job = live(box)
    status = box.call("rankguard", "status").out
    assert "RUNNING" in status and "\x1b" not in status
    row = status.splitlines()[-1].split()
    assert (row[0], *row[2:5], row[-1]) == ("0-3", "running", r"tr\x1bain", "7", "MiB")
    stacks = box.call("rankguard", "stacks", job.record["id"]).out
    titles = [line for line in stacks.splitlines() if line.startswith("==")]
    assert (
        titles == ["== the task ==", "== rank 2 ==", "== ranks 0-1,3 =="]
        and "odd_one_out" in stacks
    )
    (box.dir / "go").touch()
    assert job.finish().expect(0).err == ""


def test_a_wedged_rank_a_wedged_hub_and_a_vanished_job_are_shown_as_such(box):
    job = live(box)
    os.kill(box.marked("up1")["parent"], signal.SIGSTOP)
    assert "no answer" in box.call("rankguard", "status").out
    processes = job.survivors()
    for process in processes:
        process.suspend()
    assert "UNREACHABLE" in box.call("rankguard", "status").out
    assert "does not answer" in box.call("rankguard", "stop").err
    job.destroy()
    until(lambda: not job.survivors(), "the kill")
    for leftover in box.shm.iterdir() if box.shm else ():
        leftover.unlink()
    assert "GONE" in box.call("rankguard", "status").out
    report = box.call("rankguard", "report").out
    assert "killed before" in report and "firewall" not in report
    (path,) = (box.dir / "state/rankguard/jobs").glob("*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"host": "node9"}))
    for command in ("status", "report", "stacks"):  # from here, a firewall would look the same
        answer = box.call("rankguard", command)
        assert "a firewall is in the way" in answer.out + answer.err


@pytest.mark.parametrize(
    ("flags", "code", "kind"), [((), 0, "notice"), (("--now",), 143, "signal")]
)
def test_stop(box, flags, code, kind):
    job = box.start(
        "while not rankguard.should_stop(): mark('up')", "--each", "--max-restarts", "1"
    )
    box.marked("up")
    answer = box.call("rankguard", "stop", *flags)
    assert answer.code == 0 and ("--checkpoint-timeout" in answer.out) == bool(flags)
    cause = job.finish().expect(code, kind).record["cause"]
    assert " ".join(["rankguard stop", *flags, "was run"]) in cause["message"]
    assert "has ended" in box.call("rankguard", "stop").err


def test_the_key_is_private_and_goes_with_the_job(box):
    job = live(box)
    (ticket,) = (box.dir / "state/rankguard/jobs").glob("*.ticket")
    assert (ticket.stat().st_mode | ticket.parent.stat().st_mode) & 0o077 == 0
    contents = json.loads(ticket.read_text())
    assert not any(contents["key"] in " ".join(process.cmdline()) for process in job.survivors())
    ticket.write_text(json.dumps(contents | {"key": "00" * 32}))
    assert box.call("rankguard", "stop", "--now").code == 1
    (box.dir / "go").touch()
    assert contents["key"] not in json.dumps(job.finish().expect(0).record) and not ticket.exists()


def test_report_tells_why_and_where_the_time_went(box):
    source = "with rankguard.phase('train'): rankguard.connect().run(lambda: 1 / (me() - 1))"
    record = box.run(source, env={"SLURM_JOB_ID": "4711"}).expect(1, "batch-failed").record
    shown = box.call("rankguard", "report", "4711").out
    assert all(
        text in shown for text in ("batch-failed: rank 1", "ZeroDivisionError", "train", "#")
    )
    assert json.loads(box.call("rankguard", "report", "--json").out) == record


def test_bad_records_are_named_and_the_rest_still_list(box):
    good = box.run("", "--each").record["id"]
    folder = box.dir / "state/rankguard/jobs"
    (folder / "9-cut.json").write_text('{"format": 1, "sta')
    (folder / "9-new.json").write_text('{"format": 2}')
    listing = box.call("rankguard", "status").out
    assert good in listing and "9-cut.json: it is truncated" in listing and "format 2" in listing
    for wanted in ("9-cut", "9-new", "unheard-of"):
        job = box.call("rankguard", "report", wanted)
        assert job.code == 1 and wanted in job.said[0]


@pytest.mark.parametrize("damage", [{"started_at": "x"}, {"command": None}])
def test_a_malformed_record_costs_each_subcommand_one_warning(box, damage):
    job = box.start("while not rankguard.should_stop(): mark('up'), time.sleep(0.1)", "--each")
    box.marked("up")
    record = job.record
    bad = box.dir / "state/rankguard/jobs/9-bad.json"
    bad.write_text(json.dumps(record | damage))
    bad.with_suffix(".ticket").touch()  # so it may be the job that is meant
    assert box.call("rankguard", "stop").code == 1
    bad.with_suffix(".ticket").unlink()
    for verb in ("status", "report", "stacks", "stop"):
        answer = box.call("rankguard", verb)
        warning = f"9-bad.json: its field {next(iter(damage))} is"
        assert answer.code == 0 and (answer.out + answer.err).count(warning) == 1, answer.err
        assert ("task.py" if verb == "stacks" else record["id"]) in answer.out
    bad.unlink()
    job.finish().expect(0, "notice")


def places(value):
    """Every list or object within, with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def test_whatever_a_field_holds_the_record_is_either_shown_or_named(tmp_path, capsys):
    good = json.loads((ROOT / "tests/fixtures/format-1.json").read_text())
    good["cause"] |= {"detail": "a", "hint": "b"}
    good |= {"later_causes": [dict(good["cause"])], "left_running": ["x"], "stacks": "y"}
    good["attempts"].append(copy.deepcopy(good["attempts"][0]))
    missing, path, refused = object(), tmp_path / "jobs/1.json", 0
    path.parent.mkdir()
    odd = [
        None,
        True,
        -1,
        -8.9,
        10**400,
        float("nan"),
        "",
        "x",
        "\udcff",
        "0001-01-01",
        [],
        [1],
        {},
    ]
    for number in range(len(list(places(good)))):
        for value in (missing, *odd, {"a": None}):
            record = copy.deepcopy(good)
            holder, key = list(places(record))[number]
            holder[key] = value
            if value is missing:
                del holder[key]
            path.write_text(json.dumps(record))
            status(str(tmp_path), None, everything=True, as_json=False)
            if "cannot read" in capsys.readouterr().out:
                refused += 1
            else:
                report(store.load(str(path)), "FAILED")
                assert "started" in capsys.readouterr().out
    assert 0 < refused < (number + 1) * (len(odd) + 2)


def test_dashes_run_a_program_named_like_a_subcommand(box):
    (box.dir / box.write("#!/bin/sh\necho mine", "report")).chmod(0o755)
    job = box.call(
        "rankguard", "--each", "--", "report", env={"PATH": f"{box.dir}:{box.env['PATH']}"}
    )
    assert job.expect(0).out == "mine\n"


@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_only_on_a_terminal(box, no_color):
    box.run("", "--each")
    assert "\x1b" not in box.call("rankguard", "status").out
    master, terminal = pty.openpty()
    box.call("rankguard", "status", stdout=terminal, env={"NO_COLOR": no_color})
    assert (b"\x1b[" in os.read(master, 4096)) == (not no_color)
    os.close(master), os.close(terminal)


def test_a_thousand_ranks_fit_one_screen(capsys):
    alike = {"answered": True, "stopped": False, "running": True, "phase": "train"}
    ranks = [{"rank": r, "host": f"node{r // 8}", "step": r % 50, **alike} for r in range(1000)]
    ranks[617]["phase"] = "load"
    show_ranks(ranks)
    rows = capsys.readouterr().out.splitlines()
    assert [row.split()[0] for row in rows] == ["RANKS", "0-616,618-999", "617"]


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("st", "plain,stacks plain,status plain,stop"),
        ("--stall-f", "plain,--stall-file"),
        ("stop --n", "plain,--now"),
        ("-n 2 python st", "file,st"),
        ("-n 2 python --stall-f", ""),
        ("--config a", "file,a"),
        ("report --html a", "file,a"),
    ],
)
def test_shell_completion(box, words, offered):
    env = {"_RANKGUARD_COMPLETE": "bash_complete", "COMP_WORDS": f"rankguard {words}"}
    job = box.call("rankguard", env=env | {"COMP_CWORD": str(len(words.split()))})
    assert (job.out.split(), job.err) == (offered.split(), "")


def test_doctor_runs_a_trial_and_says_where_settings_came_from(mpi):
    job = mpi.call("rankguard", "doctor", "--json", env={"TLLM_LLMAPI_LAUNCH_STOP_TIMEOUT": "9"})
    found = json.loads(job.out)
    assert job.code == 0 and found["findings"][-1]["text"].startswith("2 ranks")
    expected = {"value": "9 s", "source": "TLLM_LLMAPI_LAUNCH_STOP_TIMEOUT"}
    assert found["settings"]["--stop-timeout"] == expected


def test_doctor_gives_each_problem_its_fix(box):
    env = {"MPI4PY_LIBMPI": "/nowhere/libmpi.so"}
    job = box.call("rankguard", "doctor", "--state-dir", "/dev/null/x", env=env)
    assert job.code == 1 and job.out.count("fix:") == 2 and "pip install mpich" in job.out


def test_a_tilde_that_no_shell_expanded_is_the_home_folder(box):
    env = {"HOME": str(box.dir / "home"), "RANKGUARD_STATE_DIR": "~/state"}
    source = "for _ in range(40): time.sleep(0.1), open('home/beat', 'a').write('.')"
    flags = ("--report=~/r.json", "--stall-file=~/beat", "--stall-timeout=3")
    (box.dir / "home").mkdir()
    job = box.run(source, "--each", *flags, form="alone", env=env)
    assert job.code == 0 and not box.has("~"), job.err
    job_id = json.loads((box.dir / "home/r.json").read_text())["id"]
    assert box.has(f"home/state/jobs/{job_id}.json")
    assert job_id in box.call("rankguard", "status", env=env).out
    assert job_id in box.call("rankguard", "report", "--state-dir=~/state", env=env).out


def test_a_rank_for_standard_input_is_refused_in_a_served_job(box):
    job = box.call("rankguard", "--stdin-rank=1", "touch", "ran")
    assert job.code == 2 and "not for a served job" in job.err and not box.has("ran")


def test_a_word_that_is_no_subcommand_and_no_program_points_to_the_help(box):
    job = box.call("rankguard", "stauts")
    assert job.code == 127 and "command not found: stauts" in job.err
    assert "see rankguard --help" in job.err


@pytest.mark.parametrize(("step", "said"), [("fetch", "another user"), ("dial", "firewall")])
def test_a_forbidden_connection_is_not_taken_for_another_users_job(monkeypatch, step, said):
    def forbid(*_):
        raise PermissionError

    monkeypatch.setattr(tickets, "fetch", str)
    monkeypatch.setattr(tickets, step, forbid)
    with pytest.raises(Refusal, match=said):
        jobs.ask("state", {"id": "1", "status": "RUNNING", "host": "node9"}, None)
