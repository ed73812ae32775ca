# builds: mpich
# forms: local inside front
set -m
# Bash tells of each change in a job when it happens to notice, and by pid.
{
    sleep 100 &
    until [[ $(</proc/$!/comm) == sleep ]]; do :; done
    kill -TSTP %1
    until [[ $(jobs -s) ]]; do :; done
    echo stopped
    kill -KILL %1
    while [[ -e /proc/$! ]]; do :; done
    wait $!
    echo "ended with $?"
    jobs >/dev/null
} 2>/dev/null
bash --norc -ic 'echo interactive' 2>/dev/null </dev/null
