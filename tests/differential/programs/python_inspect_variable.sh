# shell: PYTHONINSPECT=1 PYTHONOPTIMIZE=2 PYTHONSAFEPATH=1 PYTHONNOUSERSITE=1 PYTHONFAULTHANDLER=1 "$@"
# builds: mpich
python -c 'assert False; print(__debug__)' </dev/null
