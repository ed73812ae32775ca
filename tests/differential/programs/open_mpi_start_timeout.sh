# shell: OMPI_MCA_orte_no_session_dirs=0 OMPI_MCA_orte_report_silent_errors=1 OMPI_MCA_orte_startup_timeout=60 "$@"
# builds: system
# forms: local front
test -d "$OMPI_MCA_orte_jobfam_session_dir" && echo "$OMPI_MCA_orte_startup_timeout"
