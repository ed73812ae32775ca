"""The exit codes that are rankguard's own. docs/troubleshooting.md says when each is given."""

USAGE = 2
LOST = 122  # a node, or its health
STALLED = 123
TIMED_OUT = 124
CANNOT_START = 125
CANNOT_RUN = 126
NOT_FOUND = 127
