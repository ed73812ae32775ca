# shell: "$@" <(echo configured) 7>results
# builds: mpich
# forms: local inside front
# ranks: 1
cat "$1"
echo result >&7
