# ranks: 1
for option in -I -E -s -OO '-X faulthandler' '-X tracemalloc' '-W error'; do
    python $option -c 'import sys; print(sys.path); sys.exit("failed")'
    echo "$option $?"
done
python -S -c 'import site; site.main(); raise SystemExit(3)'
echo "-S $?"
