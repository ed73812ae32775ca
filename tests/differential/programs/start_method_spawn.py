import multiprocessing
import sys

if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    queue = context.Queue()
    children = [context.Process(target=target, args=(5,)) for target in (queue.put, sys.exit)]
    for child in children:
        child.start()
    print(queue.get())
    for child in children:
        child.join()
        print(child.exitcode)
