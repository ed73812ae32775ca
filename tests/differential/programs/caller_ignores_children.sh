# shell: perl -e '$SIG{CHLD} = "IGNORE"; exec @ARGV' "$@"
# builds: mpich
# forms: alone
echo ran
