# ranks: 1
mkdir app
echo 'import sys; print(sys.path[0], sys.argv); sys.exit(5)' >app/__main__.py
python -m zipapp app -p '/usr/bin/env python'
./app.pyz x
echo $?
rm app.pyz
