# shell: setarch -R chrt --batch 0 ionice -c 3 choom -n 300 -- "$@"
# builds: mpich system
# forms: local
cat /proc/self/personality /proc/self/oom_score_adj /proc/self/timerslack_ns
chrt -p $$ | cut -d: -f2
ionice
