# shell: "$@" 7> >(sort >sorted); wait $!
# builds: mpich
# forms: local front
echo "$PMI_RANK" >&7
