# shell: OMPI_MCA_orte_fork_agent='env COLOUR=blue' "$@"
# builds: system
# forms: local front
echo "$COLOUR"
