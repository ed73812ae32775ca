# shell: touch {json,signal,random,click,psutil,secrets,queue,select}.py; PYTHONPATH=. "$@"
# builds: mpich
# The project's own modules have common names, and it needs none of their namesakes.
python -B -c 'import secrets; print(secrets.__file__)'
python -B -c 'raise SystemExit(3)' || echo $?
