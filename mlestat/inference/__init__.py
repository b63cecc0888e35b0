"""Intervals, tests and resampling, from a solution."""
