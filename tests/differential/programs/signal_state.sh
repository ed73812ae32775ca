# forms: alone
# builds: mpich
# shell: trap '' HUP; "$@"
# As under nohup, HUP stays ignored, and nothing else is ignored or blocked.
grep SigBlk /proc/self/status
python -c 'import signal; print([signal.getsignal(n) for n in range(1, 32)])'
