"""What the training loop reads of a group, whether or not its episodes are in this process."""

import json
from dataclasses import dataclass
from pickle import PickleBuffer
from statistics import fmean, stdev

from ratoon.core.episodes import Group, is_tie
from ratoon.core.errors import TaskError

LINE_START = b"\0"
"""Stands for the step and the group at the start of a line. JSON never has this byte."""


@dataclass(frozen=True, kw_only=True)
class Summary(Group):
    """Stands for a group whose episodes stay with the worker that played them.

    It has what the functions below gave there.
    """

    lines: bytes | PickleBuffer
    """A buffer passes between processes without being copied."""
    error: str | None
    is_scored: bool
    promise: float | None


def rollout_lines(group: Group) -> bytes:
    """The played episodes' lines of ``rollouts.jsonl``, each of which has `LINE_START`."""
    if isinstance(group, Summary):
        return bytes(group.lines)
    records = (
        {"problem": group.problem.id}
        | vars(episode.outcome)
        | {"cut_off": episode.cut_off, "error": episode.error, "messages": episode.messages}
        | ({"earlier": episode.earlier} if episode.earlier else {})
        for episode in group.episodes
        if all(turn.logprobs is not None for turn in episode.turns)
    )
    return b"".join(LINE_START + json.dumps(r, default=repr)[1:].encode() + b"\n" for r in records)


def first_error(group: Group) -> str | None:
    if isinstance(group, Summary):
        return group.error
    return next((episode.error for episode in group.episodes if episode.error), None)


def is_scored(group: Group) -> bool:
    """Whether any episode has a reward."""
    if isinstance(group, Summary):
        return group.is_scored
    return any(episode.reward is not None for episode in group.episodes)


def promise(group: Group) -> float | None:
    """A group's learning signal: p(1 - p) of its mean ``attained``, or else its reward spread."""
    if isinstance(group, Summary):
        return group.promise
    scored = [episode.outcome for episode in group.episodes if episode.reward is not None]
    if attained := [outcome.attained for outcome in scored if outcome.attained is not None]:
        if wrong := [share for share in attained if not 0 <= share <= 1]:
            raise TaskError(f"{group.problem.id}: attained is from 0 to 1, not {wrong[0]}.")
        return fmean(attained) * (1 - fmean(attained))
    rewards = [outcome.reward or 0.0 for outcome in scored]
    if len(rewards) < 2:
        return None
    return 0.0 if is_tie(rewards) else stdev(rewards)
