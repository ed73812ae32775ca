# shell: "$@" 2>/dev/full
# builds: mpich
# forms: alone
echo warning >&2
echo result
