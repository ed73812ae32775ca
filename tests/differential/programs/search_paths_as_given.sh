# shell: set -- "${1#/usr/bin/}" "${@:2}"; LD_LIBRARY_PATH=:lib: "$@"
# builds: mpich system
# forms: local
# Open MPI's mpirun is called by its name here. By its full path, it would add to these.
echo "${LD_LIBRARY_PATH-unset} $PATH"
