"""Which of a rank's processes are spared, and when the others get TERM and KILL."""
