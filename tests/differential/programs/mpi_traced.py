# flags: --trace-mpi
# ranks: 3
# builds: mpich openmpi system
"""Each kind of call that the tracer stands in for gives what it gives without."""

import array

from mpi4py import MPI

world = MPI.COMM_WORLD
rank, right, left = world.rank, (world.rank + 1) % 3, (world.rank - 1) % 3
mine, theirs, status = array.array("i", [rank]), array.array("i", [0] * 3), MPI.Status()
seen = [world.bcast(rank, 1), world.gather(rank), world.alltoall([rank] * 3), world.scan(rank)]
world.Sendrecv(mine, right, 7, theirs, MPI.ANY_SOURCE, MPI.ANY_TAG, status)
seen += theirs[0], status.source, status.tag
world.Send(mine, MPI.PROC_NULL)
requests = [world.Recv_init(theirs, left), world.Send_init(mine, right)]
for _ in range(3):
    MPI.Prequest.Startall(requests), MPI.Request.Waitall([*requests, MPI.REQUEST_NULL])
for request in requests:
    request.Free()
many = [world.isend(n, right, n) for n in range(200)] + [
    world.irecv(None, left) for _ in range(200)
]
seen.append(sum(MPI.Request.waitall(many)[200:]))
world.Iallgatherv(mine, [theirs, [1, 1, 1]]).Wait()
comms = [world.Dup() for _ in range(300)] + [world.Create_cart([3]), world.Split(rank % 2)]
seen += list(theirs), [comm.allreduce(1) for comm in comms[-3:]], world.Split(MPI.UNDEFINED).py2f()
for comm in comms:
    comm.Free()
try:
    world.Send(mine, 99)
except MPI.Exception as error:
    seen.append(error.Get_error_class() == MPI.ERR_RANK)
if everyone := world.gather(seen):
    print(everyone)
