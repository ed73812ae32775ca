# shell: seq 3 | while read -r n; do "$@" $n </dev/null; done
# builds: mpich
echo "case $1"
