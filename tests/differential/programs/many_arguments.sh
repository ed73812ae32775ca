# shell: "$@" $(seq -f "%0300g.shard" 900)
# builds: mpich
# forms: local inside front
echo $# "${900}" | cksum
