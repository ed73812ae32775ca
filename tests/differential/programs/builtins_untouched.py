import builtins
import faulthandler
import os
import pickle
import sys
import threading

print(sys.excepthook is sys.__excepthook__, sys.unraisablehook is sys.__unraisablehook__)
print(sys.exit, os._exit, os.fork, builtins.__import__, type(builtins.exit), pickle.dumps(sys.exit))
print(sys.gettrace(), sys.getprofile(), threading.active_count(), faulthandler.is_enabled())
print(sys.stdout is sys.__stdout__, sys.stderr is sys.__stderr__, sys.flags, sys.warnoptions)
print(sys.path, len(os.listdir("/proc/self/task")))
try:
    sys.exit(3)
except SystemExit as error:
    print(type(error), error.args, vars(error), error.__traceback__.tb_next)
