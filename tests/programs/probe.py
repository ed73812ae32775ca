"""Reports all that a rank can see of its surroundings, and logs each signal with its sender.

Its arguments are the signals to log, and `read` if there is input. It knows nothing of rankguard,
and runs until the file `go` exists.
"""

import fcntl
import json
import os
import resource
import signal
import stat
import sys
import time
from pathlib import Path

COUNTED = {signal.Signals[f"SIG{name}"] for name in sys.argv[1:] if name != "read"}
RANK_VARIABLES = ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")


def kind_of(fd):
    try:
        mode = os.fstat(fd).st_mode
    except OSError:
        return "closed"
    if stat.S_ISCHR(mode):
        return "terminal" if os.isatty(fd) else os.readlink(f"/proc/self/fd/{fd}")
    kinds = {stat.S_IFREG: "file", stat.S_IFIFO: "pipe", stat.S_IFSOCK: "socket"}
    return kinds[stat.S_IFMT(mode)] + " without blocking" * bool(
        fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_NONBLOCK
    )


def look():
    streams = [kind_of(fd) for fd in range(3)]
    limits = [name for name in dir(resource) if name.startswith("RLIMIT_")]
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "streams": streams,
        "variables": dict(os.environ),
        "limits": {name: resource.getrlimit(getattr(resource, name)) for name in limits},
        "status": {name: status[name] for name in ("Umask", "Uid", "Cpus_allowed", "NoNewPrivs")},
        "ignored": [s for s in range(1, 32) if signal.getsignal(s) == signal.SIG_IGN],
        "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, ())),
        "nice": os.nice(0),
        "folder": os.getcwd(),
        "python": [sys.path, tuple(sys.flags), sys.warnoptions, sys.getfilesystemencoding()],
    }


rank = next((os.environ[name] for name in RANK_VARIABLES if name in os.environ), "0")
seen = look()
if rank == "0" and "read" in sys.argv:
    seen["input"] = sys.stdin.readline()
for signum in COUNTED:
    signal.signal(signum, lambda *_: None)
signal.pthread_sigmask(signal.SIG_BLOCK, COUNTED)  # only so can we learn who sent one
Path(f"draft{rank}").write_text(json.dumps({"pid": os.getpid(), "seen": seen}))
os.rename(f"draft{rank}", f"report{rank}")
while not os.path.exists("go"):
    time.sleep(0.02)  # not in sigtimedwait, which can make up a signal after STOP and CONT
    while info := signal.sigtimedwait(COUNTED, 0):
        try:
            sender = Path(f"/proc/{info.si_pid}/comm").read_text().strip()
        except OSError:
            sender = "unknown"
        with open(f"signals{rank}", "a") as log:
            print(signal.Signals(info.si_signo).name[3:], sender, file=log)
print(f"output of rank {rank}")
if sys.stderr:
    print(f"error of rank {rank}", file=sys.stderr)
