# shell: seq 3 | xargs -n 1 -P 3 "$@" | sort
# builds: mpich
# forms: local front
echo "$1 $PMI_RANK"
