# shell: echo earlier >log; "$@" >>log 2>>log 7>>log; sort -o log log
# builds: mpich
# forms: local front
echo "output $PMI_RANK"
echo "error $PMI_RANK" >&2
echo "direct $PMI_RANK" >&7
