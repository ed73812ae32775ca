# run: python task.py --size 3
# builds: mpich system
# forms: local
from mpi4py import MPI

keys = ("command", "argv", "maxprocs", "wdir")
print([MPI.INFO_ENV.get(key) for key in keys], MPI.Get_processor_name())
