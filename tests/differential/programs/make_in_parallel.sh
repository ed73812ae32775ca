# ranks: 1
printf 'all: a b\na b:\n\t+@flock lock sh -c "echo made >$@"\n\t-@exit 3\n' >Makefile
make -s -j2 2>/dev/null
seq 6 | xargs -P3 -n1 perl -e 'print $ARGV[0] * 2, "\n"' | sort -n
