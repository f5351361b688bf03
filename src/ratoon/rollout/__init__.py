"""Turning problems into groups of episodes, with their tokens on record."""

from ratoon.rollout.demonstrations import demonstrate
from ratoon.rollout.player import Player

__all__ = ["Player", "demonstrate"]
