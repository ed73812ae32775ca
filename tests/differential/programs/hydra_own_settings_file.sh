# shell: echo '-genv COLOUR blue' >hydra.conf; HYDRA_CONFIG_FILE=$PWD/hydra.conf "$@"
# builds: mpich
# forms: local front
echo "colour ${COLOUR-}"
