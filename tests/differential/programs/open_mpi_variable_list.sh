# shell: OMPI_MCA_mca_base_env_list='COLOUR=blue;SHAPE' SHAPE=round "$@"
# builds: system openmpi
# forms: local
echo "$COLOUR $SHAPE"
