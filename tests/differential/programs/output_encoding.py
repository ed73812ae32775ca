# shell: PYTHONIOENCODING=utf-16-le:replace PYTHONUTF8=1 "$@" | od -c
# ranks: 1
# builds: mpich newest
# forms: local inside front
print("caf\xe9 \ud800")
