# shell: code=9 line=x IFS=1 OPTIND=abc PS4='$(echo)' ENV=/nonexistent POSIXLY_CORRECT=1 "$@"
# run: printenv code OPTIND
# builds: mpich system
# forms: local
# Variables that mean something to a shell, for a program that is none.
