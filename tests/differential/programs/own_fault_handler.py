# ranks: 1
# varies: 0x[0-9a-f]+
import faulthandler
import signal

faulthandler.enable()
for signum in (signal.SIGUSR1, signal.SIGRTMIN + 9):
    faulthandler.register(signum)
    signal.raise_signal(signum)
print(faulthandler.unregister(signal.SIGUSR1))
