import multiprocessing
import os
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

context = multiprocessing.get_context("fork")
with ProcessPoolExecutor(2, context) as pool:
    try:
        pool.submit(os._exit, 9).result()
    except BrokenExecutor:
        print("a worker died", flush=True)
manager = context.Manager()  # shut down only as Python exits
print(manager.dict(a=1))
