# shell: mkdir bin; echo bash task.sh >bin/go; sed -i '1i #!/bin/sh' bin/go; chmod +x bin/go; PATH=bin:$PATH "$@"
# run: go
# builds: mpich system
# forms: local inside front
echo "$0"
