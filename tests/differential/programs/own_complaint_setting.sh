# shell: OMPI_MCA_orte_allowed_exit_without_sync=0 "$@"
# builds: system
# forms: local front
echo "$OMPI_MCA_orte_allowed_exit_without_sync"
