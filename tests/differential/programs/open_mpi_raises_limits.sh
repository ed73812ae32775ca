# shell: ulimit -Sn 256; OMPI_MCA_opal_set_max_sys_limits=openfiles:900 "$@"
# builds: system
# forms: local front
ulimit -Sn
