# shell: mkdir running; cd running; "$@"
# run: bash ../task.sh
# ranks: 1
# builds: mpich system
# forms: local
mv ../running ../finished
python -c 'from mpi4py import MPI; print(MPI.COMM_WORLD.size)' >result
