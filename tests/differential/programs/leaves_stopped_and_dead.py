# leaves: a stopped helper
# builds: mpich
# forms: local inside front
import signal
import subprocess

quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
subprocess.Popen(["sleep", "1000"], start_new_session=True, **quiet).send_signal(signal.SIGSTOP)
subprocess.Popen(["false"], **quiet)
print("left")
