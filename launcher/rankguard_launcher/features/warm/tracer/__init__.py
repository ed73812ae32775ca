"""--warm: the process that keeps a standby from having any effect, and notes what it reads."""
