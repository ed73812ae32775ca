# run: mpiexec -genv=COLOUR blue -wdir . -prepend-rank -n 2 bash task.sh
# builds: mpich
# forms: alone
echo "$COLOUR"
