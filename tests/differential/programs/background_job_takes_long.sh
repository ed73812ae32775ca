# builds: mpich
# forms: local
# It holds the job's output, so the launcher waits for it.
(sleep 3; echo uploaded) &
echo trained
