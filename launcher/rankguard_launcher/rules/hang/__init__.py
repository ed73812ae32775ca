"""Which rank holds the others up. These read the answers to a survey, and end nothing."""
