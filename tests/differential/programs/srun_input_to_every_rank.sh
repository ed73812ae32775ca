# shell: seq 3 | "$@"
# builds: mpich
# forms: srun_inside srun_front
echo "$SLURM_PROCID read $(wc -l)"
