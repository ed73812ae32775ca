# leaves: an agent that no one stops
# builds: mpich
# forms: local inside front
python -c '
import subprocess as s
s.Popen(["sleep", "1000"], stdin=s.DEVNULL, stdout=s.DEVNULL, stderr=s.DEVNULL, start_new_session=True)'
echo started
