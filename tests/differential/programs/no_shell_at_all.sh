# shell: unshare --mount bash -c 'mount --bind /dev/null /bin/sh; exec "$@"' bash "$@"
# builds: system
# forms: local front
echo "$PMIX_RANK"
