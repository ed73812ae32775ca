# shell: HYDRA_BINDING=user:0,0 HYDRA_MEMBIND=interleave "$@"
# builds: mpich
# forms: local front
nproc
head -1 /proc/self/numa_maps | cut -d' ' -f2
