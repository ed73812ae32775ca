# run: sh -c 'coverage run --branch task.py && coverage report && rm .coverage'
# builds: mpich oldest newest
# ranks: 1
"""The report names every file of Python that ran, outside the standard library."""

import sys

if sys.argv[1:]:
    print("never")
try:
    sys.exit(2)
except SystemExit:
    import json
print(json.dumps("covered"))
