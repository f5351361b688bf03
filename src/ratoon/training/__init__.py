"""The loop, credit assignment, KL control and checkpoints."""
