# shell: mkdir data; echo sample >data/a; "$@" 5<data 6< <(seq 3)
# ranks: 1
# builds: mpich
# forms: local front
cat /dev/fd/5/a
cat <&6
