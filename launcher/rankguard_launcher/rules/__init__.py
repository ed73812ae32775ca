"""Every decision: events and the time go in, and orders come out. No I/O."""
