# shell: PYTHONPROFILEIMPORTTIME=1 "$@"
# builds: mpich
# forms: local
# Whoever profiles a job's imports must not get another program's.
python -c 'import colorsys' 2>&1 | grep -c colorsys
