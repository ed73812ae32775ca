# shell: env PWD=/nonexistent OLDPWD=/ "$@"
# builds: mpich system
# forms: local
# run: printenv PWD OLDPWD
