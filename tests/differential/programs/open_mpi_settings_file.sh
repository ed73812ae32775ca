# shell: mkdir .openmpi; echo 'mca_base_env_list = COLOUR=blue' >.openmpi/mca-params.conf; HOME=$PWD "$@"
# builds: system openmpi
# forms: local
echo "colour ${COLOUR-}"
