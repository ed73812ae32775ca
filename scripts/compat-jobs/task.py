"""A served job."""

import rankguard


def total():
    from mpi4py import MPI

    return MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank)


with rankguard.connect() as world:
    print("sum", world.run(total)[0])
