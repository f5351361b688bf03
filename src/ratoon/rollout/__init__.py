"""Playing problems into groups of episodes, with their tokens on record."""
