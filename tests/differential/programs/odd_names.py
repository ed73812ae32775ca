# shell: mkdir $'a b\n\xff'; cd $'a b\n\xff'; LC_ALL=de_DE "$@" '' ' ' $'\xe9\xff' '*' -n --help
# run: python ../task.py
# builds: mpich oldest newest
import locale
import os
import sys

locale.setlocale(locale.LC_ALL, "")
print([os.fsencode(word) for word in sys.argv], os.getcwdb(), sys.stdout.encoding)
print(locale.format_string("%.2f", 1.5), "\xe9", file=sys.stderr)
