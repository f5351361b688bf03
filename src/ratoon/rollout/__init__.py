"""Turning problems into groups of episodes, with their tokens on record."""

from ratoon.rollout.player import BasePlayer, Player, Plays
from ratoon.rollout.replay import demonstrate, replay

__all__ = ["BasePlayer", "Player", "Plays", "demonstrate", "replay"]
