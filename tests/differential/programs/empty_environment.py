# shell: env -i PATH="$PATH" TEST_JOB_MARK="$TEST_JOB_MARK" XDG_STATE_HOME="$XDG_STATE_HOME" "$@"
# builds: mpich newest
# forms: local inside front
"""As cron starts a job."""

import os
import sys

from mpi4py import MPI

print(MPI.COMM_WORLD.allreduce(1), sys.stdout.encoding, os.environ.get("LC_CTYPE"))
