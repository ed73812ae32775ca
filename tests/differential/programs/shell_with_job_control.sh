# builds: mpich
# forms: local inside front
set -m
sleep 100 &
kill -TSTP %1
kill -KILL %1
wait 2>/dev/null
bash --norc -ic 'echo interactive' 2>/dev/null </dev/null
