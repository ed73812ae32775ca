"""The rules for one rank's supervisor. table.py shows what every event does in every stage.

Invariants:
- While the hub is there, it decides. Without it, the rank still ends, and by a deadline.
- Without the hub, a rank is gone within the cut-off grace if another attempt may follow.
- Otherwise a save that has begun keeps its time, whatever becomes of the hub.
- No supervisor that has started a process is done before it has cleaned up.
"""
