"""Turning problems into groups of episodes, with their tokens on record."""

from ratoon.rollout.player import Player
from ratoon.rollout.replay import demonstrate, replay

__all__ = ["Player", "demonstrate", "replay"]
