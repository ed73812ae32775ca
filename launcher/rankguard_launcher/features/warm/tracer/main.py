"""The tracer of one standby. Its input is a socket to the standby, and its output the supervisor's.

The standby speaks by writing to a descriptor that does not exist, so its words arrive in order
with its other calls. If the standby must not go on, we tell the supervisor why and exit, which
kills the standby. _hook/_rankguard_standby.py is the other side.
"""

import glob
import marshal
import os
import signal
import sys

from rankguard_launcher.features.warm import syscalls
from rankguard_launcher.features.warm.ptrace import Traced
from rankguard_launcher.features.warm.tracer.calls import Calls, Refused
from rankguard_launcher.features.warm.tracer.inputs import CONTENT, IDENTITY, Inputs

_MARSHAL_VERSION = 2  # the job's Python may be older than ours
_NO_DESCRIPTOR = 1 << 30


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # Slurm may signal everything
    lines, module_path = marshal.loads(os.read(0, 1 << 20))
    inputs = Inputs(module_path)
    inputs.note(os.getcwdb(), IDENTITY, 0)
    for folder in module_path:  # Python has read these already
        for path in glob.glob(glob.escape(folder) + b"/*.pth"):
            inputs.note(path, CONTENT, 0)
    calls = None
    try:
        traced = Traced(int(sys.argv[1]))
        calls = Calls(traced, inputs, lines)
        os.write(0, b".")
        _follow(traced, calls, inputs)
    except Refused as why:
        _report(calls, str(why))
    except ProcessLookupError:  # it has been killed
        pass
    except OSError as error:
        _report(calls, f"cannot be traced ({error.strerror})")


def _follow(traced: Traced, calls: Calls, inputs: Inputs) -> None:
    trusted = 0  # the thread that runs our own code, if any
    for thread, name, arguments in traced.calls():
        if name in syscalls.PRIVATE:
            continue
        if name != "write" or arguments[0] != _NO_DESCRIPTOR:
            if thread != trusted:
                calls.judge(thread, name, arguments)
            continue
        match marshal.loads(traced.read(arguments[1], arguments[2])):
            case "step", number, module, module_path:
                calls.step, calls.subject = number, module
                inputs.add_module_path(module_path)
            case "lists modules", is_on:
                calls.lists_modules = is_on
            case "trusted", is_on:
                trusted = thread if is_on else 0
            case "unfit", why:
                raise Refused(why)
            case "check", sought:
                path, step = inputs.changed(set(sought)) or (b"", 0)
                why = f"{os.fsdecode(path)} has changed since a standby read it" if path else ""
                traced.release()
                os.write(0, marshal.dumps((why, step, calls.printed), _MARSHAL_VERSION))
                return


def _report(calls: Calls | None, why: str) -> None:
    step, subject = (calls.step, calls.subject) if calls else (0, "a standby")
    os.write(1, marshal.dumps((step, f"{subject} {why}")))
