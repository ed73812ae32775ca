# run: env -u HOME nice stdbuf -oL nohup setsid -w flock -s task.py timeout 100 python task.py
from mpi4py import MPI

print(MPI.COMM_WORLD.allreduce(1))
