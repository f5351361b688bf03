"""Per-step training metrics, and the diagnosis of common failures from them.

Means over tokens leave out the tokens that constrained decoding forced.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple, Self

from ratoon.core.backend import Continuation, Example, Logprobs, StepResult, Update
from ratoon.core.episodes import Group
from ratoon.training.credit import Credited

Metrics = dict[str, float | None]


class Mean(NamedTuple):
    """A mean to which other processes may still add."""

    total: float
    size: int

    @classmethod
    def of(cls, values: Iterable[float | None]) -> Self:
        present = [value for value in values if value is not None]
        return cls(math.fsum(present), len(present))


Tally = dict[str, Mean | float]
"""The metrics of a part of a batch. A plain number is a count or a sum."""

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
"""Keys on every line of ``metrics.jsonl``, null if not measured. ``train/grad_norm`` is before
clipping. ``train/pos_logp`` and ``train/neg_logp`` split tokens by the sign of their advantage.
``logprob_gap`` is the mean absolute gap between the sampler's and the trainer's logprobs."""

WINDOW = 3
"""How many steps in a row a symptom must last before `diagnose` reports it."""

COLLAPSED_ENTROPY = 0.02
MUCH_CLIPPED = 0.25


def combined(*tallies: Tally) -> Metrics:
    """The metrics of a batch with these parts.

    ``reward/<part>`` is a reward's part before its weight, which is ``weight/<part>`` or else 1.
    """
    means, sums = defaultdict(list), defaultdict(list)
    for tally in tallies:
        for name, value in tally.items():
            if isinstance(value, Mean):
                means[name].append(value)
            else:
                sums[name].append(value)
    metrics: Metrics = {name: sum(parts) for name, parts in sums.items()}
    for name, parts in means.items():
        size = sum(part.size for part in parts)
        mean = math.fsum(part.total for part in parts) / size if size else None
        if not (name.startswith("weight/") and mean == 1):
            metrics[name] = mean
    return metrics


def rollout_metrics(groups: Sequence[Credited]) -> Metrics:
    """Metrics of sampled groups."""
    return staleness([each.group for each in groups]) | combined(rollout_tally(groups))


def staleness(groups: Sequence[Group]) -> Metrics:
    ages = [group.staleness for group in groups if group.staleness is not None]
    return {"staleness": max(ages)} if ages else {}


def rollout_tally(groups: Sequence[Credited]) -> Tally:
    episodes = [episode for credited in groups for episode in credited.group.episodes]
    turns = [turn for episode in episodes for turn in episode.turns]
    parts = [episode.outcome.parts for episode in episodes]
    weights = [episode.outcome.weights for episode in episodes]
    comparable = [each for each in groups if _is_comparable(each.group)]
    malformed = sum(episode.malformed_calls for episode in episodes)
    return {
        "avg_score": Mean.of(episode.reward for episode in episodes),
        **_by_name("reward", parts),
        **_by_name("weight", weights),
        # The mean surprise of sampled tokens estimates entropy on any backend.
        "entropy": Mean.of(-value for turn in turns for value in _unforced(turn, turn.logprobs)),
        "tied_share": Mean.of(not each.has_signal for each in comparable),
        "cut_off_share": Mean.of(turn.cut_off for turn in turns),
        **({"malformed_calls": malformed} if malformed or any(e.tools for e in episodes) else {}),
        "unscored_share": Mean.of(episode.reward is None for episode in episodes),
        "answer_tokens": Mean.of(len(turn.tokens) for turn in turns),
    }


def level_shares(groups: Sequence[Group], levels: Sequence[str]) -> Metrics:
    """The share of each level among the groups that have one."""
    drawn = [group.problem.level for group in groups if group.problem.level]
    return combined({f"level_share/{x}": Mean.of(one == x for one in drawn) for x in levels})


def example_tally(examples: Sequence[Example], logprobs: Sequence[Logprobs]) -> Tally:
    """Describe trained turns, given their log-probabilities before the update."""
    sampled = [example.advantage for example in examples if example.sampled_logprobs]
    chosen = (_unforced(*pair) for pair in zip(examples, logprobs, strict=True))
    return {
        "num_samples": len(examples),
        "logprobs_mean": Mean.of(value for turn in chosen for value in turn),
        **advantage_tally(sampled),
    }


def advantage_tally(advantages: Sequence[float]) -> Tally:
    return {
        "pos_advantage_mean": Mean.of(advantage for advantage in advantages if advantage > 0),
        "neg_advantage_mean": Mean.of(advantage for advantage in advantages if advantage < 0),
    }


def update_metrics(examples: Sequence[Example], result: StepResult, update: Update) -> Metrics:
    """Describe an update."""
    return combined(update_tally(examples, result, update))


def update_tally(examples: Sequence[Example], result: StepResult, update: Update) -> Tally:
    fresh = [(e, _unforced(e, own)) for e, own in zip(examples, result.logprobs, strict=True)]
    ratios = _log_ratios(examples, result)
    return {
        "train/loss": result.loss,
        "train/grad_norm": Mean.of([result.grad_norm]),
        "train/pos_logp": Mean.of(v for e, logprobs in fresh if e.advantage > 0 for v in logprobs),
        "train/neg_logp": Mean.of(v for e, logprobs in fresh if e.advantage < 0 for v in logprobs),
        "loss": result.loss,
        **example_tally(examples, result.logprobs),
        "logprob_gap": Mean.of(abs(log_ratio) for _, log_ratio in ratios),
        "clipped_share": Mean.of(_is_clipped(*pair, update) for pair in ratios),
    }


def over_updates(updates: Sequence[Metrics]) -> Metrics:
    """Describe several updates on the same examples: by the first, and by these means over all."""
    names = "train/loss", "train/grad_norm", "loss", "clipped_share"
    return updates[0] | combined({n: Mean.of(each[n] for each in updates) for n in names})


def _by_name(prefix: str, values: Sequence[Mapping[str, float]]) -> Tally:
    names = sorted({name for own in values for name in own})
    return {f"{prefix}/{name}": Mean.of(own.get(name) for own in values) for name in names}


def _unforced(item: Continuation, logprobs: Logprobs | None) -> list[float]:
    return [logprobs[place] for place in item.choice_places] if logprobs else []


def _is_comparable(group: Group) -> bool:
    return sum(episode.reward is not None for episode in group.episodes) > 1


def _log_ratios(examples: Sequence[Example], result: StepResult) -> list[tuple[float, float]]:
    """Each sampled token's advantage, and its log-ratio of trainer to sampler."""
    return [
        (advantages[place], logprobs[place] - example.sampled_logprobs[place])
        for example, logprobs in zip(examples, result.logprobs, strict=True)
        if example.sampled_logprobs and (advantages := example.advantages)
        for place in example.choice_places
    ]


def _is_clipped(advantage: float, log_ratio: float, update: Update) -> bool:
    if advantage > 0:
        return log_ratio > math.log1p(update.clip_eps_high)
    return advantage < 0 and log_ratio < math.log1p(-update.clip_eps)


def diagnose(lines: Sequence[Mapping[str, Any]], *, finished: bool = False) -> dict[str, str]:
    """The troubles that a stage's latest metrics show, by name.

    A ``finished`` stage is judged even if it was shorter than the window.
    """
    lines = [line for line in lines if line.get("online/groups") != 0]  # no live groups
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
            f"{fmean(cut_off):.0%} of the answers are cut off before they end, so they are "
            "graded unfinished. Raise --max-tokens, or ask for shorter answers."
        )
    if (malformed := recent("malformed_calls")) and min(malformed) > 0:
        troubles["malformed calls"] = (
            f"{fmean(malformed):.3g} tool calls a step are malformed or cut off, and reach the "
            "task as text. rollouts.jsonl shows them. Raise --max-tokens, or begin with supervised "
            "training."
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
