# ranks: 1
# builds: mpich
mkdir lib
echo 'print("found")' >lib/mine.py
export PYTHONDONTWRITEBYTECODE=1
PYTHONPATH=$PYTHONPATH:lib python -c 'import mine'
PYTHONPATH=lib:$PYTHONPATH python -c 'import mine'
# With no PYTHONPATH before, the empty entry is the working folder.
cd lib && echo 'import mine' >../tool.py && PYTHONPATH=$PYTHONPATH:/opt python ../tool.py
