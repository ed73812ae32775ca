# shell: mkfifo input; "$@" <>input
# builds: mpich system
echo "needs no input"
