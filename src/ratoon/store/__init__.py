"""Trajectories and verdicts in SQL."""
