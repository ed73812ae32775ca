# run: /bin/bash ./task.sh
# builds: system openmpi
# forms: local
echo "$OMPI_COMMAND $OMPI_ARGV"
