"""Which cases each tier runs. The choice depends only on the tests' names and parameters.

    quick   the tests that have none of the MARKS, on MPICH. A test that starts jobs runs one case
    ci      every test that is not marked `long`, without its repeats
    all     every case

A parameter in WAYS only says in which way a job is started, so cases that differ in nothing else
are repeats. CI keeps one of them, and takes the ways in turn. Every test still meets each of its
forms of launch. A case with the mark `repeat` runs only in `all`. CI has twenty minutes, so of a
test with a costly mark it runs only as many cases as MOST_IN_CI says.
"""

import zlib
from collections import Counter, defaultdict
from importlib import metadata

import pytest

MARKS = {
    "root": "it needs root",
    "slurm": "it needs the Slurm lab",
    "torch": "it needs PyTorch, or another large package",
    "tools": "it needs a compiler, a debugger, a browser, Open MPI or another Python",
    "slow": "it takes too long for the quick tier, in which another test has its feature",
}
_OTHER_MARKS = {
    "long": "it costs too much of CI's twenty minutes, so only --tier all runs it",
    "repeat": "only --tier all runs this case",
    "new_torch": "it needs PyTorch 2.15 or later, so scripts/compat runs it",
    "recorder": "it needs Gloo's flight recorder, which PyTorch has from 2.8",
    "recent_torch": "it needs the torchrun or the lazy modules of PyTorch 2.10 or later",
}
_OLDEST_PYTORCH = {"new_torch": 15, "recorder": 8, "recent_torch": 10}
WAYS = ("mpi", "n", "form", "proctrack")
MOST_IN_CI = {"torch": 1, "slurm": 2}
_NEEDING_FIXTURES = {"labs": "slurm", "built": "tools", "nvml": "tools", "browser": "tools"}


def pytest_addoption(parser):
    parser.addoption("--tier", choices=("quick", "ci", "all"), default="all")
    parser.addoption("--without-quick", action="store_true", help="leave out the quick tier")


def pytest_configure(config):
    for name, meaning in (MARKS | _OTHER_MARKS).items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    tests, chosen = defaultdict(list), set()
    for case in filter(_fits_pytorch, items):
        tests[case.nodeid.partition("[")[0]].append(case)
        for fixture in _NEEDING_FIXTURES.keys() & case.fixturenames:
            case.add_marker(_NEEDING_FIXTURES[fixture])
    for cases in tests.values():
        chosen |= {*{"quick": quick, "ci": for_ci, "all": list}[config.option.tier](cases)}
        chosen -= {*quick(cases)} if config.option.without_quick else set()
    config.hook.pytest_deselected(items=[case for case in items if case not in chosen])
    items[:] = [case for case in items if case in chosen]
    # Mixed, so that tests that compute run beside tests that wait. Those that run alone come last.
    items.sort(key=lambda case: (bool(case.get_closest_marker("alone")), _checksum(case)))


def has_pytorch(mark):
    """Whether the one that is installed is new enough for the tests with that mark."""
    versions = [one.version for one in metadata.distributions(name="torch")]
    return any(int(version.split(".")[1]) >= _OLDEST_PYTORCH[mark] for version in versions)


def _fits_pytorch(case):
    return all(has_pytorch(mark) for mark in _OLDEST_PYTORCH if case.get_closest_marker(mark))


def quick(cases):
    """Of one test."""
    plain = [
        case
        for case in cases
        if not any(map(case.get_closest_marker, [*MARKS, "repeat", "long"]))
        and _ways(case).get("mpi", "mpich") == "mpich"
    ]
    return plain[:1] if _starts_jobs(cases) else plain


def for_ci(cases):
    """Of one test. The quick tier's cases are among them."""
    if cases[0].get_closest_marker("long"):
        return []
    if not _starts_jobs(cases):
        return [case for case in cases if not case.get_closest_marker("repeat")]
    chosen, by_behaviour = quick(cases), defaultdict(list)
    for case in cases:
        if not case.get_closest_marker("repeat"):
            by_behaviour[_behaviour(case)].append(case)

    def choose(candidates):
        """The one whose ways this test has met least. Its name settles a tie."""
        met = Counter(way for case in chosen for way in _ways(case).items())
        return min(
            candidates,
            key=lambda case: (
                met["form", _ways(case).get("form")],
                sum(met[way] for way in _ways(case).items()),
                _checksum(case),
            ),
        )

    for repeats in by_behaviour.values():
        if not set(repeats) & set(chosen):
            chosen.append(choose(repeats))
    by_form = defaultdict(list)
    for repeats in by_behaviour.values():
        for case in repeats:
            by_form[_ways(case).get("form")].append(case)
    for of_one_form in by_form.values():
        if not set(of_one_form) & set(chosen):
            chosen.append(choose(of_one_form))
    for mark, most in MOST_IN_CI.items():
        costly = [case for case in chosen if case.get_closest_marker(mark)]
        chosen = [case for case in chosen if case not in costly[most:]]
    return chosen


def _checksum(case):
    return zlib.crc32(case.name.encode())


def _starts_jobs(cases):
    return "box" in cases[0].fixturenames


def _parameters(case):
    return case.callspec.params if hasattr(case, "callspec") else {}


def _ways(case):
    return {name: value for name, value in _parameters(case).items() if name in WAYS}


def _behaviour(case):
    return repr([pair for pair in sorted(_parameters(case).items()) if pair[0] not in WAYS])
