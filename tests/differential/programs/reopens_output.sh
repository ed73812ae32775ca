# ranks: 1
# With a launcher these are pipes, which opening does not empty.
echo first
echo first >&2
echo second >/dev/stdout
echo second >/dev/stderr
echo third | tee /dev/stderr
