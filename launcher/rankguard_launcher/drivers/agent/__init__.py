"""The process on each host that owns that host's ranks. It has a supervisor for each of them."""
