# run: bash task.sh -n 3 --each --help --version -- srun mpiexec
# builds: mpich
# forms: local inside srun_inside
echo "$@"
