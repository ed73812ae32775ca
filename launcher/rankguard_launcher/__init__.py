"""The part of rankguard that watches a job from outside. Nothing here is public."""

__version__ = "0.3.0"
