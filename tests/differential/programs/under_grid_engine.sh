# shell: echo 'localhost 2 all.q UNDEFINED' >nodes; PE_HOSTFILE=$PWD/nodes LSB_MCPU_HOSTS='localhost 2' HYDRA_LAUNCHER=fork HYDRA_RMK=sge "$@"
# builds: mpich
# forms: local front
echo "$PMI_RANK of $MPI_LOCALNRANKS"
