# shell: "$@"; "$@" --size 3
# builds: system openmpi
# forms: local front inside
echo "$OMPI_COMMAND ${OMPI_ARGV-unset}"
env | grep -c allowed_exit || true
