"""What is learned: the built-in tasks and the user's own, and how each is built from settings."""
