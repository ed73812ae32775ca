"""Settings in a file."""

import json

import pytest

from harness import AS_TYPED
from rankguard_launcher.commands import config, options
from rankguard_launcher.commands.option_table import OPTIONS
from rankguard_launcher.model.text import Refusal


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(user, site="", environ=(), **flags):
        (tmp_path / "user.toml").write_bytes(user if isinstance(user, bytes) else user.encode())
        (tmp_path / "site.toml").write_text(site)
        return options.read(flags, {"RANKGUARD_CONFIG": "user.toml", **dict(environ)})

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(config, "SITE", "site.toml")
    return read


def test_flags_beat_variables_which_beat_the_users_file_which_beats_the_sites(read):
    site = "term-grace = 1\nstop-timeout = 1\npeer-timeout = 1\nhook-timeout = 1"
    user = "term-grace = 2\nstop-timeout = 2\npeer-timeout = 2"
    environ = {"RANKGUARD_TERM_GRACE": "3", "RANKGUARD_STOP_TIMEOUT": "3"}
    s, sources, _ = read(user, site, environ, term_grace="4")
    assert (s.term_grace, s.stop_timeout, s.peer_timeout, s.hook_timeout) == (4, 3, 2, 1)
    assert sources["hook_timeout"] == "site.toml, line 4"
    assert read(user, site, config="off").settings.hook_timeout == 30


def test_values_as_people_write_them(read):
    text = (
        '\ufefflabel = true\r\n"stall-timeout" = 01:30:00\r\nwarm = false\r\nterm-grace = 2.5\r\n'
    )
    s = read(
        text + 'no-restart-on = [2, "64-78"]\nleader = ["a b", "c"]\nstate-dir = false'
    ).settings
    assert (s.label, s.stall_timeout, s.warm, s.term_grace) == (True, 5400, False, 2.5)
    assert (s.no_restart_on, s.leader, s.state_dir) == ([[2, 2], [64, 78]], ["a b", "c"], None)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("stall-timeout = 5m", "line 3: stall-timeout = 5m"),
        ('stall-timeout = "soon"', r"'soon' for .*user.toml, line 3 \(--stall-timeout\)"),
        ('shutdown-grace = "soon"', "line 3"),
        ("stall_timeout = 5", "line 3: stall_timeout is not a setting; try stall-timeout"),
        ("[rankguard]\nlabel = true", "line 3: rankguard is not a setting"),
        ("log-dir = true", "line 3: log-dir takes DIR"),
        ("term-grace = [1]", "line 3: term-grace takes TIME"),
        ('config = "more.toml"', "line 3: config is not a setting"),
        ("each = true", "line 3: each = true"),
    ],
)
def test_a_bad_file_names_its_line_and_key(read, line, said):
    with pytest.raises(Refusal, match=said):
        read(f"# {line.splitlines()[0]}\neach = false\n{line}\n")


def test_a_file_that_cannot_be_read_is_named(read):
    for text, flags in (b"\xff\xfe", {}), ("", {"config": "gone"}), ("", {"config": "/dev/zero"}):
        with pytest.raises(Refusal, match="cannot read /"):
            read(text, **flags)


@pytest.mark.parametrize("build", ["mpich", pytest.param("oldest", marks=pytest.mark.tools)])
def test_a_job_its_subcommands_and_doctor_go_by_the_file(box, build):
    box.build, given = build, ("--config", "job.toml")
    box.write('each = true\nnproc-per-node = 2\nlabel = true\nstate-dir = "kept"', "job.toml")
    job = box.call("rankguard", *given, "echo", "hi", env=AS_TYPED)
    assert sorted(job.out.splitlines()) == ["[0] hi", "[1] hi"]
    assert json.loads(box.call("rankguard", "report", "--json", *given).out)["ranks"] == 2
    doctor = box.call("rankguard", "doctor", "--json", env={"RANKGUARD_CONFIG": "job.toml"})
    source = json.loads(doctor.out)["settings"]["--label"]["source"]
    assert (doctor.code, source) == (0, f"{box.dir}/job.toml, line 3")


def test_the_first_screen_of_help_is_for_a_newcomer(box):
    lines = box.call("rankguard", "--help").out.splitlines()
    assert all(
        word in "".join(lines[:24]) for word in ("srun", "-n N", "--stall-timeout", "doctor")
    )
    assert all(f"  {option.flag} " in "".join(lines) for option in OPTIONS)
