# ranks: 1
"""Experiment trackers record every module's version, and copy the source of local ones."""

import sys

print([name for name, module in sys.modules.items() if hasattr(module, "__version__")])
print(sorted(name for name in set(sys.modules) - set(sys.builtin_module_names) if name[0] != "_"))
