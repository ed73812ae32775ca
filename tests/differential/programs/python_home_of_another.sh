# shell: PYTHONHOME=/usr "$@"
# builds: newest
# An environment module sets this for the Python that the job uses, which is not every Python.
/usr/bin/python3 -c 'import sys; print(sys.prefix)'
