# shell: mkfifo line; "$@"
# builds: mpich system
# forms: local
if test "${PMI_RANK-$PMIX_RANK}" = 0; then seq 50000 >line; else cksum <line; fi
