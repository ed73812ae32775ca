# shell: top=$PWD; deep=$(printf '%0200d/' 1 2 3 4); mkdir -p $deep; cd $deep; "$@" $top/task.sh
# run: bash
# builds: mpich system
# forms: local
pwd | wc -c
