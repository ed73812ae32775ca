# shell: ulimit -Sn 500; umask 027; COLOUR=blue "$@"
# builds: mpich openmpi
# forms: local
import os
import resource
import signal
import sys

from mpi4py import MPI

parent = MPI.Comm.Get_parent()
if parent == MPI.COMM_NULL:
    parent = MPI.COMM_WORLD.Spawn(sys.executable, [__file__], maxprocs=1)
else:
    print(os.environ["COLOUR"], os.getcwd(), os.umask(0))
    print(resource.getrlimit(resource.RLIMIT_NOFILE), signal.pthread_sigmask(signal.SIG_BLOCK, []))
parent.Barrier()
parent.Disconnect()
