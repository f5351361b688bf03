"""Learning an upstream model's recurring calls, and answering them where it agrees."""
