# shell: set -- "$(command -v "$1")" "${@:2}"; env -u PATH "$@"
# builds: mpich
# forms: local
# run: /bin/sh task.sh
echo "$PATH"
