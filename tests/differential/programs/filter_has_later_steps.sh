# forms: local inside front
# ranks: 1
# builds: mpich
exec > >(cat >raw; python -c 'import threading; threading.Event().wait(1)'; gzip -n raw)
seq 1000
