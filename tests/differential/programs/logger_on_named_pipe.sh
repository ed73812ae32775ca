# forms: local inside front
# ranks: 1
# builds: mpich
mkfifo pipe
(sort -rn pipe >sorted; rm pipe) &
seq 300000 >pipe
