"""`serve`, with its canary and its dashboard."""
