"""The batch size, learning rate, epochs and test size that suit the data, model and hardware.

The rules read only counts and never a clock, so one machine always makes the same choice.
"""

import math
import random
from collections.abc import Sequence

from ratoon.backends.model import Capacity
from ratoon.backends.torch.tree import PrefixTree
from ratoon.core.episodes import Group

STEPS_PER_EPOCH = 200
"""A batch grows only while an epoch keeps this many steps. Few large steps learn less."""

LEAST_BATCH, MOST_BATCH_ON_CPU, MOST_BATCH = 8, 32, 128
EPOCHS = 3

STEPS_FOR_LABELS, MOST_EPOCHS_FOR_LABELS = 300, 8
"""Classification gets this many steps whatever the time budget: a model may predict one label for
over a hundred steps before it learns the rule, and repeating labels does little harm."""

RATES = {"adamw": 1e-3, "muon": 3e-3}

RATES_WIDTH = 576
"""`RATES` suit an adapter on a model of this hidden size, and shrink in proportion for wider."""

LEAST_TEST = 200
_SAMPLED_ROWS = 256


def batch_size(groups: int, capacity: Capacity) -> int:
    """A power of two."""
    most = MOST_BATCH_ON_CPU if capacity.on_cpu else MOST_BATCH
    return min(max(1 << (groups // STEPS_PER_EPOCH).bit_length() >> 1, LEAST_BATCH), most)


def learning_rate(optimizer: str, capacity: Capacity) -> float:
    return float(f"{RATES[optimizer] * min(RATES_WIDTH / capacity.width, 1):.2g}")


def epochs(groups: Sequence[Group], batch: int, capacity: Capacity) -> int:
    """Up to `EPOCHS` within the token budget, at least one, and more for small labelled sets."""
    least = 1
    if groups[0].problem.label is not None:
        needed = math.ceil(STEPS_FOR_LABELS / math.ceil(len(groups) / batch))
        least = min(needed, MOST_EPOCHS_FOR_LABELS)
    affordable = round(capacity.tokens / (len(groups) * tokens_per_group(groups, batch)))
    return max(min(EPOCHS, affordable), least)


def most_tested(groups: Sequence[Group], batch: int, capacity: Capacity) -> int:
    """How many such problems can be tested in about a sixth of the training time budget."""
    return max(round(capacity.tokens / 3 / tokens_per_group(groups, batch)), LEAST_TEST)


def tokens_per_group(groups: Sequence[Group], batch: int) -> float:
    """The mean tokens per group, counting a prefix that is shared within a batch once."""
    sample = random.Random(0).sample(list(groups), min(len(groups), _SAMPLED_ROWS))
    tokens = 0
    for start in range(0, len(sample), batch):
        episodes = (e for group in sample[start : start + batch] for e in group.episodes)
        tokens += len(PrefixTree([t.prompt + t.tokens for e in episodes for t in e.turns]))
    return tokens / len(sample)
