# builds: mpich
# forms: torchrun
"""It takes its signals on its own thread, forks, and at last becomes another program."""

import os
import signal
import sys

import torch.distributed as dist

signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
dist.init_process_group("gloo")
os.kill(os.getpid(), signal.SIGUSR1)
signal.sigwait([signal.SIGUSR1])
if not (child := os.fork()):
    os._exit(7)
os.write(1, f"{os.waitpid(child, 0)[1]}\n".encode())
dist.barrier()
os.execv(sys.executable, ["python", "-c", "import os; os.write(1, b'done\\n')"])
