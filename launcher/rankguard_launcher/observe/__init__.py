"""What watches a job in order to explain it. An error here never ends the job."""
