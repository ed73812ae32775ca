# ranks: 1
python -m venv --without-pip venv
venv/bin/python -c 'import sys; print(sys.path); sys.exit(3)'
echo $?
rm -r venv
