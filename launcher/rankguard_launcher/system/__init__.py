"""Processes, signals, sockets and files, with no knowledge of jobs."""
