import atexit

from mpi4py import MPI

atexit.register(lambda: print(MPI.COMM_WORLD.allgather(MPI.COMM_WORLD.rank)))
key = MPI.Comm.Create_keyval(delete_fn=lambda *_: print("finalizing", flush=True))
MPI.COMM_SELF.Set_attr(key, 1)
atexit.register(MPI.COMM_SELF.Delete_attr, key)
