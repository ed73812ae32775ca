# shell: taskset -c "$(grep -Po 'Cpus_allowed_list:\s*\K\d+' /proc/self/status)" "$@"
# builds: mpich system
# forms: local inside front
nproc
grep Cpus_allowed_list /proc/self/status
