# shell: PYTHONSTARTUP=/nonexistent PYTHONHASHSEED=7 PYTHONMALLOC=malloc PYTHONUNBUFFERED=1 PYTHONCOERCECLOCALE=0 "$@"
# builds: mpich
# forms: local front
python -c 'import os; os.write(1, b"%d\n" % hash("a"))'
