# shell: "$@" >log 2>&1
# forms: alone
# builds: mpich
for n in $(seq 500); do
    echo "step $n"
    echo "warning $n" >&2
done
