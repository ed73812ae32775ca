# shell: chmod 777 . tmp; HOME=/nonexistent $(as_user 65534) env -u XDG_STATE_HOME "$@"
# varies: rankguard: cannot write the job's record.*\n
# forms: local front
# builds: mpich
import os

from mpi4py import MPI

print(os.getuid(), MPI.COMM_WORLD.allreduce(1))
