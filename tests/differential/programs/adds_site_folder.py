# ranks: 1
"""This runs every .pth file again."""

import site
import sys

site.addsitedir(site.getsitepackages()[0])
print(sys.path)
