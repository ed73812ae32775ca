# shell: OMPI_MCA_btl=self,tcp OMPI_MCA_btl_tcp_if_include=lo PMIX_MCA_gds=hash "$@"
# builds: system openmpi
# forms: local
from mpi4py import MPI

print(MPI.COMM_WORLD.allreduce(1))
