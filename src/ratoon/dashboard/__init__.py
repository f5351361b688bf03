"""Read-only pages on runs and the store, which need no build step and nothing from outside."""
