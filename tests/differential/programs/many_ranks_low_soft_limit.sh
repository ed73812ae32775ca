# shell: ulimit -Sn 64; "$@"
# ranks: 9
# builds: mpich
# forms: local front
echo "$PMI_RANK $(ulimit -Sn)"
