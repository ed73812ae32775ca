# shell: chmod 777 . tmp; mkdir -m 333 drop; cd drop; setpriv --bounding-set -dac_override,-dac_read_search "$@"
# run: bash ../task.sh
# builds: mpich system
# forms: local
# Needs root, as unshare does.
echo "$PWD" >>where
