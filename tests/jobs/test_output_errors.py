"""An error in writing the job's output is the job's error."""

import pytest

from harness import AS_TYPED


@pytest.mark.parametrize("flags", [[], ["--label"], ["--stall-timeout", "1h"]])
@pytest.mark.parametrize("form", ["alone", "local", "front", "inside"])
def test_a_full_disk_fails_the_job(box, form, flags):
    with open("/dev/full", "w") as full:
        job = box.start("print(1)", *flags, form=form, stdout=full, env=AS_TYPED)
    assert job.finish(linger=30 if form == "inside" else 0).code != 0  # mpiexec waits for nothing
    if form != "inside":  # there the launcher meets the error after we have gone
        assert job.record["status"] == "FAILED" and job.record["exit_code"] == job.code
    if form in ("alone", "local"):
        assert "No space left on device" in job.err


def test_a_file_that_reaches_its_size_limit_fails_the_job(box):
    job = box.call("bash", "-c", "ulimit -f 2000; exec rankguard -n 2 --each seq 1000000")
    assert "File too large" in job.expect(1, "output-failed").record["cause"]["message"]


def test_a_full_standard_error_is_no_error_while_the_job_writes_nothing_to_it(box):
    with open("/dev/full", "w") as full:
        assert box.run("print(1)", "--each", "--label", stderr=full).expect(0).out.count("1\n") == 2
