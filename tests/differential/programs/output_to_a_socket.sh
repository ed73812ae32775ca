# shell: python -c "$(sed -n 's/^## //p' task.sh)" "$@"
# builds: mpich
# forms: local front
# ranks: 1
# A service manager or sshd gives a socket, which cannot be opened by its name in /dev.
## import socket, subprocess, sys
## ours, theirs = socket.socketpair()
## subprocess.run(sys.argv[1:], stdout=theirs, stderr=theirs, check=True)
## print(sorted(ours.recv(999).split()))
echo out >/dev/stdout
echo error >/dev/stderr
