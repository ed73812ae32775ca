"""What two of a job's processes must agree on. The launcher may import nothing else."""
