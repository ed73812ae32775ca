"""The rules for one attempt at a job. table.py shows what every event does in every stage.

Invariants:
- Once something has gone wrong, a deadline is always set, and no event moves it later.
- A hint from inside a program ends nothing by itself.
- Nothing is killed until a roll call has shown which ranks had failed by themselves.
- A cause is never withdrawn, so a job that has failed cannot end with 0.
"""
