# builds: mpich
# forms: local
# It holds the job's output, so the launcher waits for it.
(sleep 7; echo uploaded) &
echo trained
