# shell: "$@" <&-; "$@" >&- 2>/dev/null; "$@" 2>&-
# builds: mpich
# forms: alone
echo output
echo error >&2
echo ran >>seen
