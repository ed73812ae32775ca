# shell: PMI_NO_FORK=1 PMIX_TIMEOUT=90 OMPI_MCA_orte_abort_timeout=3 "$@"
# builds: mpich
# forms: alone front
# flags: --max-restarts 1
echo "$PMI_NO_FORK $PMIX_TIMEOUT $OMPI_MCA_orte_abort_timeout"
