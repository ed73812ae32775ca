# shell: SLURM_LABELIO=1 SLURM_STDERRMODE=errors-%t.log "$@"
# builds: mpich
# forms: srun_inside srun_front
echo "$SLURM_PROCID of $SLURM_NTASKS on $(hostname)"
echo "warning $SLURM_PROCID" >&2
