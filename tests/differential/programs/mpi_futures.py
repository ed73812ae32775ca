# run: python -m mpi4py.futures task.py
from mpi4py.futures import MPIPoolExecutor

if __name__ == "__main__":
    with MPIPoolExecutor() as pool:
        print(list(pool.map(abs, range(-3, 3))), repr(pool.submit(int, "x").exception()))
