# builds: mpich
for _ in $(seq 200); do sleep 0.2 & done
wait
for _ in $(seq 100); do (true &); done
echo done
