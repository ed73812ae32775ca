"""What we know of Slurm and of the MPI launchers."""
