"""Scoring replies."""

from ratoon.rewards.functions import Reward, RewardFunction, score_reply

__all__ = ["Reward", "RewardFunction", "score_reply"]
