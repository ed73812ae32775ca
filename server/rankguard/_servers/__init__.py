"""The leader, the followers and the stop helper."""
