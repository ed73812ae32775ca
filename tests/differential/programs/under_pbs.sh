# shell: printf 'localhost\nlocalhost\n' >nodes; PBS_NODEFILE=$PWD/nodes PBS_JOBID=7.head HYDRA_LAUNCHER=fork "$@"
# builds: mpich
# forms: local front
echo "$PBS_JOBID $PMI_RANK of $MPI_LOCALNRANKS"
