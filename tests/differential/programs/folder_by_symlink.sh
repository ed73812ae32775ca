# shell: mkdir real; ln -s real link; cd link; "$@"
# run: bash ../task.sh
# builds: mpich
pwd
pwd -P
