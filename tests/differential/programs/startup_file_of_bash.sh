# shell: echo 'echo loaded >>loads' >modules; BASH_ENV=$PWD/modules "$@"
# builds: mpich system
# forms: local
echo ran
