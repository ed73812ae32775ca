# builds: mpich system
# forms: local
from mpi4py import MPI

world = MPI.COMM_WORLD
print(world.Get_attr(MPI.UNIVERSE_SIZE), world.Split_type(MPI.COMM_TYPE_SHARED).size)
