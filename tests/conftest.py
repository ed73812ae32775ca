import fcntl
import os
import signal

import pytest

pytest.register_assert_rewrite("harness", "lab", "manual", "recipes")

import fake_gpus  # noqa: E402
from harness import BUILDS, Sandbox  # noqa: E402
from lab import Labs  # noqa: E402

# Under nohup or in a script's background these are ignored, which jobs would inherit.
for signum in signal.SIGHUP, signal.SIGINT, signal.SIGQUIT:
    if signal.getsignal(signum) == signal.SIG_IGN:
        signal.signal(signum, lambda *_: None)


@pytest.fixture(autouse=True)
def turn(request, tmp_path_factory):
    """A test marked `alone` shares the machine with no other worker's test."""
    folder = tmp_path_factory.getbasetemp().parent
    with open(folder / "queue.lock", "w") as queue, open(folder / "turn.lock", "w") as lock:
        fcntl.flock(queue, fcntl.LOCK_EX)
        alone = request.node.get_closest_marker("alone")
        fcntl.flock(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        fcntl.flock(queue, fcntl.LOCK_UN)
        yield
        fcntl.flock(lock, fcntl.LOCK_UN)


@pytest.fixture
def box(tmp_path):
    sandbox = Sandbox(tmp_path)
    yield sandbox
    sandbox.close()


@pytest.fixture(params=BUILDS)
def mpi(request, box):
    """A sandbox for each MPI build in turn."""
    box.build = request.param
    return box


@pytest.fixture(scope="session")
def nvml(tmp_path_factory):
    fake_gpus.build(folder := tmp_path_factory.mktemp("nvml"))
    return folder


@pytest.fixture
def gpus(box, nvml):
    """Four, which every job of the test sees."""
    fake = fake_gpus.Gpus(box.dir / "gpus", nvml)
    box.variables |= fake.env
    return fake


@pytest.fixture(scope="session")
def all_labs():
    with Labs() as labs:
        yield labs


@pytest.fixture
def labs(all_labs):
    """Call it, with the arguments of `Lab`, to borrow a cluster for this test."""
    yield all_labs.borrow
    all_labs.take_back()


@pytest.fixture
def lab(labs):
    return labs()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = (
            "failed",
            f"nothing may be skipped in CI: {report.longrepr}",
        )
    return report
