"""The process that holds the rules for the run and its attempts."""
