"""Promotion, canaries, and the rounds of continuous training."""
