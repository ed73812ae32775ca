# shell: mkdir lib; echo >lib/e.c; gcc -shared lib/e.c -o lib/libtinfo.so.6; unshare --mount sh -c 'mount --bind /bin/bash /bin/sh; LD_LIBRARY_PATH=$PWD/lib exec "$@"' sh "$@"; rm -r lib
# run: printenv PMI_SIZE
# builds: mpich
# forms: local
# A conda environment's libraries can spoil the system's bash, which may be sh.
