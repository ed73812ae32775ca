# ranks: 3
# builds: mpich system openmpi
# forms: local
test "${PMI_RANK-$PMIX_RANK}" = 2 || exit 0
sleep 4
echo last
