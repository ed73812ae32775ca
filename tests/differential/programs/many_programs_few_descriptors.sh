# shell: ulimit -n 128; "$@"
# ranks: 1
# builds: mpich
# forms: local
for n in $(seq 200); do python -c "print($n)"; done
