# forms: local inside front
# ranks: 1
exec > >(sleep 1; cat >log)
echo hello
