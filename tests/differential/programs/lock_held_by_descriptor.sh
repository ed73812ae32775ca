# shell: exec 9>lock; flock 9; "$@"; exec 9>&-; flock -n lock echo released
# builds: mpich
# forms: local inside front
exec 200>other 3>&1 4>&2
echo locked >&3
