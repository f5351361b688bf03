"""Telling the user, in plain words, when a run cannot learn."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

WINDOW = 3
"""Steps in a row that a symptom must last."""

COLLAPSED_ENTROPY = 0.02
MUCH_CLIPPED = 0.25


def diagnose(lines: Sequence[Mapping[str, Any]], *, finished: bool = False) -> dict[str, str]:
    """The troubles that a stage's latest metrics show, by name.

    A ``finished`` stage is judged even if it was shorter than the window.
    """
    lines = [line for line in lines if line.get("online/groups") != 0]  # those played nothing
    if len(lines) < WINDOW and not finished:
        return {}

    def recent(key: str) -> list[float]:
        return [line[key] for line in lines[-WINDOW:] if line.get(key) is not None]

    troubles = {}
    if (tied := recent("tied_share")) and min(tied) == 1:
        troubles["tied"] = (
            "All groups are tied: the answers to each problem earn the same reward, so there is "
            "nothing to learn from. If the reward is high, the task is solved. Otherwise raise "
            "--temperature or --group-size, give partial credit, or begin with supervised training."
        )
    if (cut_off := recent("cut_off_share")) and min(cut_off) > 0.5:
        troubles["cut off"] = (
            f"{fmean(cut_off):.0%} of the answers are cut off before they end, so the reward "
            "sees unfinished text. Raise --max-tokens, or ask for shorter answers."
        )
    if (unscored := recent("unscored_share")) and min(unscored) > 0.5:
        troubles["unscored"] = (
            f"{fmean(unscored):.0%} of the episodes fail or get None as their reward, and only "
            "those with a score can be learned from. rollouts.jsonl has each one's error."
        )
    clipped = recent("clipped_share")
    if any(recent("staleness")) and min(clipped, default=0) > MUCH_CLIPPED:
        troubles["stale"] = (
            f"{fmean(clipped):.0%} of the tokens are clipped, and teach nothing: the weights move "
            "far between playing a batch and learning from it. Lower --max-staleness or --lr."
        )
    entropy = recent("entropy")
    if entropy and max(entropy) < COLLAPSED_ENTROPY and min(tied, default=0) > 0.9:
        troubles["entropy"] = (
            f"Entropy has collapsed to {fmean(entropy):.2g} per token: the model nearly always "
            "gives the same answer, so it cannot find better ones. If the reward is still low, "
            "start again with a lower --lr, or a higher --kl-weight or --entropy-bonus."
        )
    return troubles
