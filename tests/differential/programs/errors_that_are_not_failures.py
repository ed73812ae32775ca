# varies: 0x[0-9a-f]+
import atexit
import code
import sys
import threading

from mpi4py import MPI


class Broken:
    def __del__(self):
        raise OSError("in a finalizer")


if MPI.COMM_WORLD.rank == 0:
    for target, argument in ((sys.exit, 3), (int, "x")):
        thread = threading.Thread(target=target, args=(argument,))
        thread.start()
        thread.join()
    Broken()
    code.InteractiveInterpreter().runsource("1 / 0")
    sys.excepthook(KeyError, KeyError("only shown"), None)
    atexit.register(int, "y")
print(MPI.COMM_WORLD.allreduce(1))
sys.exit(256)
