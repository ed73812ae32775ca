# varies: in [\d.]+s
# ranks: 1
"""
>>> sys.exit(3)
Traceback (most recent call last):
SystemExit: 3
"""

import doctest
import sys
import unittest


class Case(unittest.TestCase):
    def test_exit(self):
        self.assertRaisesRegex(SystemExit, "why", sys.exit, "why")


print(doctest.testmod(), flush=True)
unittest.main()
