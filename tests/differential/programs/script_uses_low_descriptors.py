# run: bash -c 'exec 3>a 4>b 5>c; exec {fd}>d; python task.py'
# builds: system openmpi
from mpi4py import MPI

print(MPI.COMM_WORLD.allreduce(1))
