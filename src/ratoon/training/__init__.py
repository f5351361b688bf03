"""A run: its settings, its plan, the loop, the algorithms and the checkpoints."""
