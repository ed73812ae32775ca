# shell: env -- -n=5 --each=1 "a b=c" "$@"
# builds: mpich
# forms: local front
printenv -- -n --each 'a b'
