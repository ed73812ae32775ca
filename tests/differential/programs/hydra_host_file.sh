# shell: echo localhost:2 >hosts; HYDRA_HOST_FILE=$PWD/hosts HYDRA_LAUNCHER=fork "$@"
# builds: mpich
# forms: local front
echo "$PMI_RANK of $PMI_SIZE"
