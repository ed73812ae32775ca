"""Plain data that everything else speaks in. It imports nothing of ours."""
