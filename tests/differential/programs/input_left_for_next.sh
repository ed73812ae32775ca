# shell: seq 3 >input; { "$@"; cat; } <input
# builds: mpich
# forms: alone
read -r line
echo "took $line"
