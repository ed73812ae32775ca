# shell: "$@" 2>&1 | { sleep 1; sort | uniq -c; }
# builds: mpich
# forms: local
echo begun
exec >&-
sleep 0.3
echo ended >&2
