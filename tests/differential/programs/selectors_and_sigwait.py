# ranks: 1
"""Nothing is pending, and nothing comes, but what it sends itself."""

import os
import signal

signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print(signal.sigpending(), signal.sigtimedwait(signal.valid_signals(), 0.5))
os.kill(os.getpid(), signal.SIGTERM)
print(signal.sigwait({signal.SIGTERM}))
