"""What a job has only if it asks for it. drivers/plugins.py says how each plugs in."""
