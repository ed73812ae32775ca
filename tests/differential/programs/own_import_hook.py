# ranks: 1
import importlib.util
import sys


class Watcher:
    def find_spec(self, name, path, target=None):
        if name.startswith("mpi4py"):
            print("finding", name)


sys.meta_path.insert(0, Watcher())
spec = importlib.util.find_spec("threading")
spec.loader = importlib.util.LazyLoader(spec.loader)
lazy = sys.modules["threading"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(lazy)
print(lazy.active_count())
print(importlib.import_module("mpi4py.MPI").COMM_WORLD.size)
