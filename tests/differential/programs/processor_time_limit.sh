# shell: ulimit -St 100; ulimit -s unlimited; ulimit -Sl 0; ulimit -Si 0; "$@"
# builds: mpich system
# forms: local
cat /proc/self/limits
