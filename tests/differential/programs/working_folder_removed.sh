# shell: mkdir scratch; cd scratch; "$@"
# run: bash ../task.sh
# ranks: 1
# builds: mpich
rmdir ../scratch
python -c 'print("from nowhere")'
