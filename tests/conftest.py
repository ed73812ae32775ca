import os

import pytest

pytest.register_assert_rewrite("harness", "lab")

from harness import BUILDS, Sandbox, mpirun  # noqa: E402


@pytest.fixture
def box(tmp_path):
    sandbox = Sandbox(tmp_path)
    yield sandbox
    sandbox.close()


@pytest.fixture(params=BUILDS)
def mpi(request, box):
    """A sandbox for each MPI build in turn."""
    if not os.path.exists(mpirun(request.param)[0]):
        pytest.skip("the system's Open MPI is not installed (openmpi-bin on Debian)")
    box.build = request.param
    return box


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = (
            "failed",
            f"nothing may be skipped in CI: {report.longrepr}",
        )
    return report
