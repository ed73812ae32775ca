# The launcher waits for whoever holds the job's output.
# forms: local inside front
# builds: mpich
(sleep 1; echo copied; echo whole >>copies) &
echo trained
