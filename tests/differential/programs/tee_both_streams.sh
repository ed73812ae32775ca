# ranks: 1
# forms: local inside front
exec > >(tee out.log) 2> >(gzip -n >err.log.gz)
seq 5000
seq 50000 >&2
