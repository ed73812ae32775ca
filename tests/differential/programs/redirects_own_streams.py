# ranks: 1
import os
import sys
import time

os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT), 1)
os.dup2(1, 2)
os.close(0)
time.sleep(1.2)
print("to the log", flush=True)
sys.stdout = sys.stderr = None
