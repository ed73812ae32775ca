# builds: mpich
# forms: local front
import socket

from mpi4py import MPI

world = MPI.COMM_WORLD
listener = socket.create_server(("127.0.0.1", 0))
address = world.bcast(listener.getsockname())
line = socket.create_connection(address) if world.rank else listener.accept()[0]
other = MPI.Comm.Join(line.fileno())
print(other.sendrecv(world.rank, 0))
other.Disconnect()
