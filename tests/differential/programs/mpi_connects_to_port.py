# builds: mpich openmpi
# forms: local
from mpi4py import MPI

world = MPI.COMM_WORLD
port = world.bcast(MPI.Open_port() if world.rank == 0 else None)
other = MPI.COMM_SELF.Connect(port) if world.rank else MPI.COMM_SELF.Accept(port)
print(other.sendrecv(world.rank, 0))
other.Disconnect()
