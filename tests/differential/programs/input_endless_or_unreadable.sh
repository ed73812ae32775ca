# shell: "$@" </dev/zero; "$@" 0>/dev/null
# builds: system
# forms: alone
echo "unread"
