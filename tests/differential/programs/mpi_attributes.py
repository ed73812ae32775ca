# forms: local inside front
from mpi4py import MPI

world = MPI.COMM_WORLD
print(world.rank, world.Get_attr(MPI.APPNUM), world.Get_attr(MPI.TAG_UB), MPI.Query_thread())
print(world.rank, MPI.INFO_ENV.get("maxprocs"), world.Split_type(MPI.COMM_TYPE_SHARED).rank)
