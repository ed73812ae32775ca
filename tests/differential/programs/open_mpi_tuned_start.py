# shell: OMPI_MCA_ess_base_stream_buffering=1 OMPI_MCA_orte_keep_fqdn_hostnames=1 "$@"
# builds: system
# forms: local front
from mpi4py import MPI

print(MPI.COMM_WORLD.allreduce(1))
