# shell: OMPI_MCA_mca_base_env_list='LD_LIBRARY_PATH=/opt/own/lib' "$@"
# builds: openmpi
# forms: local front
echo "${LD_LIBRARY_PATH-unset}"
