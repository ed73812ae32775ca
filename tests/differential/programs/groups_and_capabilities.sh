# shell: chmod 777 . tmp; $(as_user 54323 | sed 's/--clear-groups/--groups 7,8 --no-new-privs/') "$@"
# builds: mpich system
# forms: local
grep -E '^(Groups|Cap|NoNewPrivs)' /proc/self/status
