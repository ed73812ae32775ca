# ranks: 1
for option in -I -E -S -s -OO '-X faulthandler' '-X tracemalloc' '-W error'; do
    python $option -c 'import sys; print(sys.path); sys.exit("failed")'
    echo "$option $?"
done
