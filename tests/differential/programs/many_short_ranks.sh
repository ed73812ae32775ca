# ranks: 12
# builds: mpich system
echo "${PMI_RANK:-$PMIX_RANK}"
