# shell: unshare --mount sh -c 'mount --bind /bin/bash /bin/sh; exec env LC_ALL=xx_XX.UTF-8 "$@"' sh "$@"
# run: printenv LC_ALL
# builds: mpich system
# forms: local
# Where sh is bash, it complains of a locale that is not installed.
