# shell: stdbuf -oL -eL "$@"
# builds: mpich system
# forms: local
echo "$_STDBUF_O ${LD_PRELOAD##*/}"
