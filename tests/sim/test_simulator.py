"""The simulator's promises, and proof that it would notice rules that are wrong."""

import draw
import pytest
from simulate import outcome, story_of, survey
from world import World

from harness import ROOT
from rankguard_launcher.model import protocol as p
from rankguard_launcher.rules.attempt import table as job
from rankguard_launcher.rules.rank import table as rank
from rankguard_launcher.rules.run import table as run
from rankguard_launcher.rules.table import nothing

ENDINGS = {"finished", "notice", "signal", "task-failed", "rank-died", "batch-failed", "stall"}
ENDINGS |= {"node-lost", "probe-failed", "deadline", "setup-failed", "hub killed"}
RARE_ENDINGS = {"output-failed"}


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.repeat) for n in range(10_000, 24_000, 2000))]
)
def test_every_promise_holds(first):
    _, seeds = survey(range(first, first + 2000))
    for ending, seed in seeds.items():
        assert ending in ENDINGS | RARE_ENDINGS, story_of(seed)
    assert seeds.keys() >= ENDINGS


def test_no_host_arrives_across_a_partition():
    world = next(world for world in map(World, range(99)) if world.commands)
    world.kernel.cut_until["host0"] = 1000
    world.add_host()
    world.kernel.run(5)
    assert list(world.hub.run.present) == ["host0"]


def test_a_seed_fixes_its_story():
    assert story_of(5) == story_of(5) != story_of(6) and "FAULT" in story_of(5)


def end_late(attempt, sender, event):
    job.ending.fail(attempt, sender, event)
    attempt.stage = job.stages.Ending({-9}, set(), attempt.now + 999)


def as_if_0(attempt, sender, end):
    job.exits.rank_ended(attempt, sender, end.replace(code=0))


@pytest.mark.parametrize(
    ("table", "row", "wrong_rule", "breach"),
    [
        (run, (p.Signalled, ""), run.moves.to_attempt, "restarted after a signal"),
        (job, (p.Ended, "rank"), as_if_0, "false success"),
        (job, (p.StepFrozen, ""), job.ending.begin, "cut a save"),
        (job, (p.Failing, ""), job.ending.shutdown_is_late, "healthy job"),
        (job, (p.Failed, ""), end_late, "bound"),
        (rank, (rank.stages.Silence, p.HERE), rank.moves.give_up_joining, "left a process"),
        (rank, (p.Exit, p.HUB), lambda r, _: rank.moves.leave(r, p.Exit(0)), "exited 0"),
    ],
)
def test_a_wrong_rule_is_found(monkeypatch, table, row, wrong_rule, breach):
    rules = {s: r if r is nothing else wrong_rule for s, r in table.TABLE.rows[row].items()}
    monkeypatch.setitem(table.TABLE.rows, row, rules)
    assert any(breach in outcome(seed) for seed in range(5000))


@pytest.mark.slow
@pytest.mark.long
def test_10000_seeds_keep_the_promises_and_give_the_design_pages_stages():
    page = (ROOT / "docs/design.md").read_text()
    assert [table for table in draw.tables() if table not in page] == []
