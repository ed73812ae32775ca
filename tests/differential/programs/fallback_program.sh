python -c 'import no_such_accelerator' 2>/dev/null || python -c 'print("on the processor")'
