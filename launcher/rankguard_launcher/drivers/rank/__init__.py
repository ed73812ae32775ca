"""A rank's supervisor: the parent of its processes."""
