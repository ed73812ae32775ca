import importlib.metadata
import importlib.util

importlib.invalidate_caches()
print(importlib.metadata.version("mpi4py"), importlib.util.find_spec("mpi4py.MPI").origin)
from mpi4py import MPI  # noqa: E402

print(type(MPI.__loader__), type(MPI.__spec__.loader), importlib.reload(MPI).COMM_WORLD.size)
