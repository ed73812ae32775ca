# ranks: 2
python - <<END
from mpi4py import MPI
print(MPI.COMM_WORLD.allreduce(1))
END
