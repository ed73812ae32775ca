# shell: OMPI_MCA_opal_set_max_sys_limits=core:0,stacksize:4194304,filesize:100000000 "$@"
# builds: system
# forms: local front
ulimit -c -s -f
