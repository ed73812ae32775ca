"""One loop for each process, which turns the world into events, and orders into acts."""
