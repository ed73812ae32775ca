"""The wrapper gives the real program the launcher's descriptor, and collects its output."""

import subprocess
import sys

PROGRAM = "from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1))"
run = subprocess.run([sys.executable, "-c", PROGRAM], close_fds=False, capture_output=True)
print(run.returncode, run.stdout, run.stderr)
