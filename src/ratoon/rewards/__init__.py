"""Scoring replies and recorded episodes."""

from ratoon.rewards.answers import (
    action_reward,
    format_reward,
    length_reward,
    reasoning_reward,
    reasoning_score,
    score_answer,
)
from ratoon.rewards.archetypes import Archetype, load_archetypes
from ratoon.rewards.composite import behaviour_scores, score_trajectories
from ratoon.rewards.judge import Judge
from ratoon.rewards.metrics import behaviour_metrics, success_rate
from ratoon.rewards.outcomes import credit, pnl_scores, risk_score, score_outcomes
from ratoon.rewards.relative import RunningNormaliser, preference_scores, rank_scores
from ratoon.rewards.scorer import Scorer

__all__ = [
    "Archetype",
    "Judge",
    "RunningNormaliser",
    "Scorer",
    "action_reward",
    "behaviour_metrics",
    "behaviour_scores",
    "credit",
    "format_reward",
    "length_reward",
    "load_archetypes",
    "pnl_scores",
    "preference_scores",
    "rank_scores",
    "reasoning_reward",
    "reasoning_score",
    "risk_score",
    "score_answer",
    "score_outcomes",
    "score_trajectories",
    "success_rate",
]
