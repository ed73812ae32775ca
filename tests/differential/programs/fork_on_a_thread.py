# varies: (?m)^.*(DeprecationWarning|os.fork).*\n
# ranks: 1
import os
import sys
import threading


def work():
    if os.fork() == 0:
        sys.exit(3)
    print(os.wait()[1])


threading.Thread(target=work).start()
