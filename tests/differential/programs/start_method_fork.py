import multiprocessing
import sys

context = multiprocessing.get_context("fork")
with context.Pool(2) as pool:
    print(pool.map(abs, range(-3, 3)), flush=True)
child = context.Process(target=sys.exit, args=(5,))
child.start()
child.join()
print(child.exitcode)
