# shell: f() { echo function; }; export -f f; env A=$'\xff\n=' B= c.d=1 E=$(printf %0100000d) "$@"
# builds: mpich
# forms: local inside front
f
printenv A B c.d E | cksum
