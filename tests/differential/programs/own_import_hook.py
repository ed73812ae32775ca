# ranks: 1
import importlib.util
import sys


class Watcher:
    def find_spec(self, name, path, target=None):
        if name.startswith("mpi4py"):
            print("finding", name)


sys.meta_path.insert(0, Watcher())
spec = importlib.util.find_spec("mpi4py.MPI")
spec.loader = importlib.util.LazyLoader(spec.loader)
lazy = sys.modules["mpi4py.MPI"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(lazy)
print(lazy.COMM_WORLD.size)
