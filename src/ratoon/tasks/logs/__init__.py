"""The task ``logs``: what agents did, and how it turned out."""
