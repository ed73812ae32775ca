# shell: PMI_NO_FORK=1 "$@"
# builds: mpich
# forms: alone
mpiexec -n 2 printenv PMI_NO_FORK
