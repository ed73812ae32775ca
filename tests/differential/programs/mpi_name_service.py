# builds: mpich
# forms: local inside front
from mpi4py import MPI

world = MPI.COMM_WORLD
if world.rank == 0:
    MPI.Publish_name("solver", "a port")
world.barrier()
print(MPI.Lookup_name("solver"))
world.barrier()
if world.rank == 0:
    MPI.Unpublish_name("solver", "a port")
