# shell: salloc --quiet --nodes=2 --ntasks=2 "$@"
# builds: mpich
# forms: srun_inside srun_front
# ranks: 1
# A rank starts steps of its own, one of which fails.
srun --overlap --nodes=1 --ntasks=1 false 2>/dev/null || echo "failed with $?"
srun --overlap --nodes=1 --ntasks=1 echo step
