"""Answering a survey, of processes that may hold the GIL, be blocked in C, or be stopped.

All but surveyor.py and subject.py load on first use, since most jobs are never surveyed.
"""
