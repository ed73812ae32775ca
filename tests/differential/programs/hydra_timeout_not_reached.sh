# shell: MPIEXEC_TIMEOUT=600 MPIEXEC_PORT_RANGE=20000:30000 HYDRA_IFACE=lo "$@"
# builds: mpich
# forms: local front
echo "$PMI_RANK $MPIEXEC_TIMEOUT"
