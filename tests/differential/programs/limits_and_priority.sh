# shell: ulimit -Sn 500; ulimit -Ss 4096; ulimit -Sc 0; umask 027; nice -n 3 "$@"
# builds: mpich
# forms: local inside front
ulimit -Sa
ulimit -Ha
umask
nice
cat /proc/self/oom_score_adj
grep -E '^(Cpus_allowed|NoNewPrivs|Seccomp):' /proc/self/status
