# shell: unshare --ipc --cgroup "$@"
# builds: mpich system
# forms: local
from mpi4py import MPI

window = MPI.Win.Allocate_shared(8, comm=MPI.COMM_WORLD)
print(len(window.Shared_query(0)[0]))
window.Free()
