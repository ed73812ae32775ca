"""CPython's own tests, as a job of ours: each that passes bare passes under rankguard.

They are the system Python's (libpython3.X-testsuite on Debian), or those of the interpreter that
TEST_CPYTHON names. With TEST_EXHAUSTIVE=1 all are run, and not just a spread.
"""

import os
from xml.etree import ElementTree

import pytest
from compare import Way, observe

pytestmark = pytest.mark.tools
PYTHON = os.environ.get("TEST_CPYTHON", "/usr/bin/python3")
PROCESSES = ("*ProcessesTestProcess", "*TestSubclassingProcess", "*TestSharedMemory")
# regrtest's options that pick the spread. It leaves out repeats, and tests that sleep or race.
SPREAD = {
    "sys": [],
    "os": [],
    "signal": [f"--ignore={name}" for name in ("Siginterrupt*", "ItimerTest", "StressTest")],
    "subprocess": ["--match=POSIXProcessTestCase", "--match=RunFuncTestCase", "--ignore=*timeout*"],
    "threading": ["--match=Thread*", "--match=Subinterp*", "--match=Except*", "--match=Atexit*"],
    "atexit": [],
    "faulthandler": ["--ignore=*_later*"],
    "multiprocessing_fork": [f"--match={name}" for name in PROCESSES],
    "multiprocessing_spawn": ["--match=TestResourceTracker", "--match=TestCloseFds"],
    "multiprocessing_forkserver": ["--match=*forkserver_*", "--match=TestFlags"],
    "multiprocessing_main_handling": ["--match=test_basic_script", "--match=test_package"],
}


def results(outcome):
    """What went wrong with each test, by name: nothing, if it passed."""
    assert "results.xml" in outcome.files, outcome.err.decode(errors="replace")
    return {
        case.get("name"): [
            f"{child.tag}: {child.text}"
            for child in case
            if child.tag in ("error", "failure", "skipped")
        ]
        for case in ElementTree.fromstring(outcome.files["results.xml"][1]).iter("testcase")
        if case.get("name")
    }


@pytest.mark.parametrize("module", SPREAD)
def test_what_passes_bare_passes(module, tmp_path_factory):
    way, seed = Way("mpich", "local"), tmp_path_factory.mktemp("c") / "seed"
    seed.mkdir()
    options = [] if os.environ.get("TEST_EXHAUSTIVE") else SPREAD[module]
    command = [PYTHON, "-m", "test", "--junit-xml=results.xml", *options, f"test_{module}"]

    bare = observe(seed, way, [*way.bare(1), *command], patience=1200)
    passed = [name for name, trouble in results(bare).items() if not trouble]
    assert passed, bare.out.decode(errors="replace")

    ours = observe(seed, way, [*way.guarded(1), *command], patience=1200)
    found = results(ours)
    worse = {name: trouble for name in passed if (trouble := found.get(name, ["not run"]))}
    assert not worse, "\n".join(f"{name}: {trouble[0]}" for name, trouble in worse.items())
    assert ours.code in (0, bare.code), ours.err.decode(errors="replace")
    assert not ours.survivors
    print(f"{len(passed)} passed both ways")
