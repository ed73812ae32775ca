# shell: PMI_MMAP_SYNC_WAIT_TIME=300 PMIX_TIMEOUT=90 PMIX_MCA_gds=hash "$@"
# builds: mpich system
# forms: local
echo "${PMI_MMAP_SYNC_WAIT_TIME-unset} ${PMIX_TIMEOUT-unset} ${PMIX_MCA_gds-unset}"
