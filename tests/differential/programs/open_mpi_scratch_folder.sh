# builds: system openmpi
# forms: local
# Open MPI gives its ranks a folder of their own, and removes it.
echo kept >"$PMIX_SERVER_TMPDIR/note$PMIX_RANK"
cat "$PMIX_SERVER_TMPDIR/note$PMIX_RANK"
rm "$PMIX_SERVER_TMPDIR/note$PMIX_RANK"
