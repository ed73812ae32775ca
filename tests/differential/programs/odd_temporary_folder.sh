# shell: long=$PWD/$(printf %0150d); mkdir $long; TMPDIR=$long "$@"; TMPDIR=/nonexistent "$@"
# builds: mpich
# forms: local inside front
echo "$TMPDIR"
