"""--warm: the process that keeps a standby from having any effect, and notes what it reads.

It uses ptrace. An audit hook would miss native code and `stat`, and a seccomp filter could not be
taken off when the standby becomes the rank.

Not even ptrace sees native code read a variable. So a standby must start with the variables that
its rank will have, and that is why rank 0 chooses each attempt's port one attempt ahead.
"""
