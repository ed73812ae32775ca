# shell: echo localhost slots=2 >hosts; OMPI_MCA_orte_default_hostfile=$PWD/hosts "$@"
# builds: system
# forms: local front
echo "$OMPI_COMM_WORLD_LOCAL_SIZE $OMPI_MCA_orte_default_hostfile"
