# forms: alone
# builds: mpich
# shell: trap '' HUP USR2; "$@"
# What the caller ignores stays ignored, and nothing else is ignored or blocked.
grep -E '^Sig(Blk|Ign)' /proc/self/status
python -c 'import signal; print([signal.getsignal(n) for n in range(1, 32)])'
