# shell: echo 'print("customized")' >sitecustomize.py; PYTHONDONTWRITEBYTECODE=1 PYTHONPATH=. "$@"
# forms: alone
# builds: mpich oldest newest
python -c 'import sitecustomize; print(sitecustomize.__file__)'
PYTHONPATH= python -c 'import sys; print("sitecustomize" in sys.modules)'
