# shell: seq 5000 | "$@"
# builds: system
# forms: local inside front
echo "$PMIX_RANK read $(cksum)"
