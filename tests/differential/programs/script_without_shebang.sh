# shell: chmod +x task.sh; "$@"
# run: ./task.sh
# builds: mpich
# forms: local inside front
echo "run by the shell"
