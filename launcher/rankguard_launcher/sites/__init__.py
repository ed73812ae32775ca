"""What is particular to a scheduler, a launcher or a server."""
