# ranks: 1
# builds: mpich
# forms: local
# shell: echo earlier >log; "$@" >>log
echo first
echo second | tee /dev/stdout
