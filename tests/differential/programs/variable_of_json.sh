# shell: CONFIG='{"a": ["b;c", "d,e"], "f": "$g"}' "$@"
# builds: mpich system openmpi
# forms: local
echo "$CONFIG"
