# shell: unshare --mount sh -c 'mount --bind /bin/bash /bin/sh; exec env SHELLOPTS=xtrace "$@"' sh "$@"
# run: echo traced
# builds: mpich
# forms: local
# Where sh is bash, it takes its options from the environment.
