# shell: exec 300>results; ulimit -n 128; "$@"
# builds: mpich
# forms: local front
echo result >>/dev/fd/300
