# ranks: 1
"""Freezers and dependency scanners walk the import system by hand."""

import importlib.util
import modulefinder
import pkgutil
import pydoc

print(len(importlib.util.find_spec("threading").loader.get_source("threading")))
print(type(pkgutil.get_importer("")), modulefinder.ModuleFinder().find_module("json", None)[1])
print(pydoc.locate("sys.exit").__doc__)
