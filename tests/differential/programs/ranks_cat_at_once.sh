# shell: seq -w 100000 >data; "$@" >output; wc -c <output; rm output
# builds: mpich
# forms: local
# To a regular file, cat copies inside the kernel, with no lock on the shared offset.
for _ in $(seq 50); do cat data; done
