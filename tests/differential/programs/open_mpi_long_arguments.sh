# shell: "$@" $(seq -f shard-%04g.bin 2000) $'\xff' 'a b'
# builds: system
# forms: local front
echo "$# $(cksum <<<"$OMPI_ARGV")"
