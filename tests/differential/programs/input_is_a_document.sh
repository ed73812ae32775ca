# shell: "$@" <<<$'first\nsecond'
# ranks: 1
# builds: mpich system
# forms: local
read -r line
echo "$line, then $(cat /dev/stdin)"
