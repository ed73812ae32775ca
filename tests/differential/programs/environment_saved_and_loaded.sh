# builds: system openmpi
# forms: local
# As for `docker run --env-file`, which takes each line for a variable.
env | grep -cvE '^[A-Za-z_][A-Za-z0-9_]*=' || true
