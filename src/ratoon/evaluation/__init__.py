"""Scores with their intervals, paired comparisons, saved suites and the report."""
