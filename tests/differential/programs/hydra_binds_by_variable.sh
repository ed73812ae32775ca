# shell: HYDRA_BINDING=hwthread "$@"
# builds: mpich
# forms: local front
echo "$PMI_RANK $(grep Cpus_allowed_list /proc/self/status)"
