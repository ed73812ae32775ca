trap 'echo on exit' EXIT
trap 'echo on error' ERR
for signal in HUP INT QUIT USR1 USR2 ALRM TERM; do
    trap "echo on $signal" $signal
    kill -$signal $$
done
false
exit 0
