# shell: seq 1000 1999 >work; "$@" 5<work | sort | cksum
# builds: mpich
# forms: local front
# The ranks share one offset, and so take each item once.
for _ in $(seq 5); do flock work dd bs=500 count=1 status=none <&5; done
