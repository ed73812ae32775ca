# run: gdb -q -nx -batch -iex 'set auto-load off' -ex run --readnever --args python task.py
# varies: (?m)process \d+|^.*(libthread_db|auto-load).*\n
# builds: mpich
import time

time.sleep(1.2)
print("debugged")
