"""The numbers that describe a step. One that does not apply is ``None``, never zero.

A mean over tokens leaves out those that a constraint forced, which would only dilute it.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

from ratoon.core.backend import Continuation, Example, Logprobs, StepResult, Update
from ratoon.core.episodes import Group
from ratoon.training.credit import Credited

Metrics = dict[str, float | None]

ON_EVERY_LINE = (
    "train/loss",
    "train/grad_norm",
    "train/pos_logp",
    "train/neg_logp",
    "loss",
    "logprobs_mean",
    "pos_advantage_mean",
    "neg_advantage_mean",
    "avg_score",
    "kl",
    "entropy",
    "clipped_share",
    "tied_share",
    "logprob_gap",
)


def rollout_metrics(groups: Sequence[Credited]) -> Metrics:
    """Describe sampled groups."""
    episodes = [episode for credited in groups for episode in credited.group.episodes]
    turns = [turn for episode in episodes for turn in episode.turns]
    parts = [episode.outcome.parts for episode in episodes]
    names = sorted({name for part in parts for name in part})
    ages = [each.group.staleness for each in groups if each.group.staleness is not None]
    return {
        **({"staleness": max(ages)} if ages else {}),
        "avg_score": _mean(episode.reward for episode in episodes),
        **{f"reward/{name}": _mean(part.get(name) for part in parts) for name in names},
        # The mean surprise of sampled tokens estimates entropy on any backend.
        "entropy": _mean(-value for turn in turns for value in _chosen(turn, turn.logprobs)),
        "tied_share": _mean(not each.has_signal for each in groups if _is_comparable(each.group)),
        "cut_off_share": _mean(turn.cut_off for turn in turns),
        "unscored_share": _mean(episode.reward is None for episode in episodes),
        "answer_tokens": _mean(len(turn.tokens) for turn in turns),
    }


def level_shares(groups: Sequence[Group], levels: Sequence[str]) -> Metrics:
    """The share of each level among the groups that have one."""
    drawn = [group.problem.level for group in groups if group.problem.level]
    return {f"level_share/{level}": _mean(one == level for one in drawn) for level in levels}


def example_metrics(examples: Sequence[Example], logprobs: Sequence[Logprobs]) -> Metrics:
    """Describe trained turns, given their log-probabilities before the update."""
    sampled = [example.advantage for example in examples if example.sampled_logprobs]
    chosen = (_chosen(*pair) for pair in zip(examples, logprobs, strict=True))
    return {
        "num_samples": len(examples),
        "logprobs_mean": _mean(value for turn in chosen for value in turn),
        **advantage_metrics(sampled),
    }


def advantage_metrics(advantages: Sequence[float]) -> Metrics:
    """The mean advantage of the turns that did well, and of those that did badly."""
    return {
        "pos_advantage_mean": _mean(advantage for advantage in advantages if advantage > 0),
        "neg_advantage_mean": _mean(advantage for advantage in advantages if advantage < 0),
    }


def update_metrics(
    examples: Sequence[Example], results: Sequence[StepResult], update: Update
) -> Metrics:
    """Describe one or more updates on the same examples."""
    fresh = [(e, _chosen(e, own)) for e, own in zip(examples, results[0].logprobs, strict=True)]
    loss = fmean(result.loss for result in results)
    return {
        "train/loss": loss,
        "train/grad_norm": _mean(result.grad_norm for result in results),
        "train/pos_logp": _mean(v for e, logprobs in fresh if e.advantage > 0 for v in logprobs),
        "train/neg_logp": _mean(v for e, logprobs in fresh if e.advantage < 0 for v in logprobs),
        "loss": loss,
        **example_metrics(examples, results[0].logprobs),
        "logprob_gap": _mean(abs(drift) for _, drift in _drifts(examples, results[0])),
        "clipped_share": _mean(
            _is_clipped(advantage, drift, update)
            for result in results
            for advantage, drift in _drifts(examples, result)
        ),
    }


def _chosen(item: Continuation, logprobs: Logprobs | None) -> list[float]:
    return [logprobs[place] for place in item.choice_places] if logprobs else []


def _is_comparable(group: Group) -> bool:
    return sum(episode.reward is not None for episode in group.episodes) > 1


def _drifts(examples: Sequence[Example], result: StepResult) -> list[tuple[float, float]]:
    """Each sampled token's advantage, and its log-ratio of trainer to sampler."""
    return [
        (example.advantage, logprobs[place] - example.sampled_logprobs[place])
        for example, logprobs in zip(examples, result.logprobs, strict=True)
        if example.sampled_logprobs
        for place in example.choice_places
    ]


def _is_clipped(advantage: float, drift: float, update: Update) -> bool:
    if advantage > 0:
        return drift > math.log1p(update.clip_high)
    return advantage < 0 and drift < math.log1p(-update.clip_low)


def _mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None
