# builds: mpich system
# forms: local
# As a container's wrapper does, which passes on only the launcher's variables.
mapfile -t chosen < <(env | grep -E '^(PMI|OMPI_|MPI|PATH=|TMPDIR=|TEST_)')
env -i "${chosen[@]}" python -c 'from mpi4py import MPI; print(MPI.COMM_WORLD.allreduce(1))'
