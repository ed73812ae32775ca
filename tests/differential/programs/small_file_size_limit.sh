# shell: (ulimit -f 1; "$@" 2>&1) | cat
# builds: mpich
# forms: local inside front
echo fits
python -c 'print("so does this")'
