"""What any of the job's programs may call: progress, phases, supervise and MLflow."""
