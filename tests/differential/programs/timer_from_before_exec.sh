# shell: perl -e 'alarm 600; exec @ARGV' "$@"
# builds: mpich system
# forms: local
perl -e 'print alarm(0), "\n"'
