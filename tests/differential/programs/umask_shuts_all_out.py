# shell: umask 0777; "$@"
# builds: mpich
# forms: local
# Needs root, as unshare does.
from pathlib import Path

from mpi4py import MPI

Path(f"rank{MPI.COMM_WORLD.rank}").write_text("done")
