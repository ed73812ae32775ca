# shell: flock lock "$@"; flock -n lock echo released
# builds: mpich system
# forms: local
flock -n lock true || echo held
