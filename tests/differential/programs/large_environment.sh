# shell: export $(seq -f "SERVICE_%g_PORT=$(printf %080d)" 1500); "$@"
# builds: mpich system
# forms: local
# Kubernetes sets variables for every service of a namespace.
env | grep ^SERVICE_ | sort | cksum
