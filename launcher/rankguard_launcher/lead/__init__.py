"""The hub, where the rules run: in the process in front, or else beside rank 0."""
