# shell: chmod 777 . tmp; unshare --user "$@"
# builds: mpich
# forms: local front
id -u
