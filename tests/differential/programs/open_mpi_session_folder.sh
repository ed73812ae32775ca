# shell: mkdir tmp/own; OMPI_MCA_orte_tmpdir_base=$PWD/tmp/own "$@"
# builds: system
# forms: local front
echo "${OMPI_FILE_LOCATION%%/ompi.*}"
