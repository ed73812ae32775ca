import sys

if sys.version_info >= (3, 13):
    import _interpreters as interpreters
else:
    import _xxsubinterpreters as interpreters

for _ in range(3):
    interpreter = interpreters.create()
    interpreters.run_string(interpreter, "print('inside', flush=True)")
    interpreters.destroy(interpreter)
print("outside")
