# shell: timeout 100 "$@" & wait $!
# builds: mpich system
# forms: local
echo ran
