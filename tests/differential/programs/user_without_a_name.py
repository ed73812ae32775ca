# shell: chmod 777 . tmp; $(as_user 54322) env -u HOME -u USER -u LOGNAME -u XDG_STATE_HOME "$@"
# varies: rankguard: cannot write the job's record.*\n
# forms: local front inside
# builds: mpich
import os

from mpi4py import MPI

print(os.getuid(), os.environ.get("HOME"), MPI.COMM_WORLD.allreduce(1))
