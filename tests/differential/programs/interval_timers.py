import signal
import time

seen = set()
timers = {
    signal.ITIMER_REAL: signal.SIGALRM,
    signal.ITIMER_VIRTUAL: signal.SIGVTALRM,
    signal.ITIMER_PROF: signal.SIGPROF,
}
for timer, signum in timers.items():
    signal.signal(signum, lambda signum, _: seen.add(signum))
    signal.setitimer(timer, 0.005, 0.005)
while len(seen) < 3:
    pass
time.sleep(0.2)
for timer in timers:
    signal.setitimer(timer, 0)
print(sorted(seen))
