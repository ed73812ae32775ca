# builds: mpich openmpi
# forms: local
import threading


def work():
    from mpi4py import MPI

    print(MPI.COMM_WORLD.allreduce(1))
    MPI.Finalize()


threading.Thread(target=work).start()
