# shell: setpriv --egid 7 --keep-groups "$@"
# run: grep ^Gid /proc/self/status
# builds: mpich
# forms: local front
# Needs root, as unshare does.
