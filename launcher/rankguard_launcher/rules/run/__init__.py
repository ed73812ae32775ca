"""The rules for a run of attempts. table.py shows what every event does in every stage.

Invariants:
- An attempt begins only once the last one's processes are gone, or have had the time to end.
- After a signal or a notice, in whatever stage it comes, no attempt follows. The exception is TERM
  to a host that the job can do without: see succession.py.
- A host that is excluded has no rank of any later attempt, unless it has passed a check since.
- The last attempt's verdict is the job's, and is recorded once.
"""
