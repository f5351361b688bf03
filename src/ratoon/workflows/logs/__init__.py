"""Recorded trajectories: importing, choosing, scoring and writing them."""
