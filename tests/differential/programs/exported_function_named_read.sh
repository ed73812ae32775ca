# shell: read() { echo own; }; export -f read; unshare --mount bash -c 'mount --bind /bin/bash /bin/sh; exec "$@"' bash "$@"
# builds: mpich
# forms: local front
sleep 1
read
