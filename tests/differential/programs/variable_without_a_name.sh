# shell: env =odd "$@"
# run: printenv PMI_RANK
# builds: mpich
# forms: local front
