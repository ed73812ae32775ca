"""The rules. Events and the time go in; orders and one verdict come out. No I/O."""
