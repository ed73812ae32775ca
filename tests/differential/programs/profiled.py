# run: python -m cProfile -o /dev/null task.py
import cProfile
import sys

print(sum(range(1000)), cProfile.__name__)
sys.exit(0)
