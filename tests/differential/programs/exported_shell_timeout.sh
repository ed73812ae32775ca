# shell: unshare --mount sh -c 'mount --bind /bin/bash /bin/sh; TMOUT=1 exec "$@"' sh "$@"
# builds: mpich system
# forms: local
# On Red Hat's systems sh is bash, and hardened ones export TMOUT, which also limits `read`.
sleep 3
echo done
