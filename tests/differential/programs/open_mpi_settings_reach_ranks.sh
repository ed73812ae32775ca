# shell: OMPI_MCA_orte_base_help_aggregate=0 OMPI_MCA_pmix_server_max_wait=5 "$@"
# builds: system openmpi
# forms: local
echo "$OMPI_MCA_orte_base_help_aggregate $OMPI_MCA_pmix_server_max_wait"
