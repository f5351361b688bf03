"""Training a model until it gives some corrected answers, and holding it still on other prompts."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import fmean
from typing import NamedTuple

from ratoon.core.backend import Backend, Example, Logprobs, Request, Sampling, Tokens, Update
from ratoon.core.episodes import Turn
from ratoon.core.progress import Progress

AIM = 0.9
"""The probability that a right answer is trained to, and that of all others beside a bad one."""

MOST_PASSES, EXTRA_PASSES = 150, 20
"""Training gives up on `AIM` this long after the model's likeliest answers have become right."""

YIELDING = 0.98
"""The KL penalty shrinks by this in each pass that leaves a target unfollowed, so those win."""

BATCH, ANCHORS_PER_STEP = 8, 6
SETTLED = 0.05
"""The `drift` on the anchors below which training may stop."""


@dataclass(frozen=True)
class Target:
    """An answer to give or, if it is bad, to avoid."""

    turn: Turn
    is_bad: bool


class Standing(NamedTuple):
    """How a model does on some targets."""

    followed: int
    """How many right answers are its likeliest, and how many bad ones are not."""
    short: list[Target]
    """Those that have not reached `AIM`."""


def measure(backend: Backend, targets: Sequence[Target]) -> Standing:
    turns, followed, short = [target.turn for target in targets], 0, []
    scored = backend.logprobs(turns) if turns else []
    for target, logprobs in zip(targets, scored, strict=True):
        chance = math.exp(sum(logprobs))
        follows = _follows(backend, target, logprobs)
        followed += follows
        if not follows or (1 - chance if target.is_bad else chance) < AIM:
            short.append(target)
    return Standing(followed, short)


def following(backend: Backend, targets: Sequence[Target]) -> list[bool]:
    """For each target, whether the model follows it."""
    scored = backend.logprobs([target.turn for target in targets]) if targets else []
    return [_follows(backend, *pair) for pair in zip(targets, scored, strict=True)]


def _follows(backend: Backend, target: Target, logprobs: Logprobs) -> bool:
    return _is_likeliest(backend, target.turn, logprobs) != target.is_bad


def _is_likeliest(backend: Backend, turn: Turn, logprobs: Logprobs) -> bool:
    """Whether greedy decoding gives it. Only a token that has no majority can be beaten."""
    doubtful = (at for at, value in enumerate(logprobs) if value < math.log(0.5))
    for at in sorted(doubtful, key=logprobs.__getitem__):
        [drawn] = backend.sample([Request(turn.prompt + turn.tokens[:at], 0)], Sampling(1, 0))
        if drawn.tokens[0] != turn.tokens[at]:
            return False
    return True


def anchors_for(backend: Backend, prompts: Sequence[Tokens], sampling: Sampling) -> list[Turn]:
    """The model's own answers to other prompts, with the log-probabilities that it gives them."""
    if not prompts:
        return []
    drawn = backend.sample([Request(prompt, 0) for prompt in prompts], sampling)
    turns = [Turn(prompt, own.tokens) for prompt, own in zip(prompts, drawn, strict=True)]
    scored = backend.logprobs(turns)
    return [Turn(t.prompt, t.tokens, own) for t, own in zip(turns, scored, strict=True)]


def drift(backend: Backend, anchors: Sequence[Turn]) -> float:
    """How far the log-probability of the anchors' tokens has fallen, on average."""
    if not anchors:
        return 0.0
    before = chain.from_iterable(anchor.logprobs or () for anchor in anchors)
    return fmean(before) - fmean(chain.from_iterable(backend.logprobs(anchors)))


def teach(
    backend: Backend,
    targets: Sequence[Target],
    anchors: Sequence[Turn],
    lr: float,
    progress: Progress,
) -> None:
    """Train on the targets that fall short, with a KL penalty on the anchors.

    One correction among thousands of calls would be outvoted. Trained alone, it would become the
    answer to everything. So it is repeated for as long as it takes, beside the anchors.
    """
    chance, extra, hold = random.Random(0), 0, 1.0
    for _ in range(MOST_PASSES):
        followed, left = measure(backend, targets)
        progress("Learning corrections", followed, len(targets))
        extra += followed == len(targets)
        is_overdue = followed == len(targets) and extra > EXTRA_PASSES
        if is_overdue or (not left and drift(backend, anchors) < SETTLED):
            return
        hold *= 1 if followed == len(targets) else YIELDING
        right = [target for target in targets if not target.is_bad]
        left = left or chance.sample(right, min(len(right), BATCH))
        chance.shuffle(left)
        for start in range(0, max(len(left), 1), BATCH):
            held = chance.sample(anchors, min(len(anchors), ANCHORS_PER_STEP))
            backend.train_step(
                _examples(left[start : start + BATCH], held), Update(lr, kl_weight=hold)
            )


def _examples(targets: Sequence[Target], anchors: Sequence[Turn]) -> list[Example]:
    taught = sum(len(target.turn.tokens) for target in targets)
    held = sum(len(anchor.tokens) for anchor in anchors)
    return [
        *(
            Example(t.turn.prompt, t.turn.tokens, 1 / taught, -1 if t.is_bad else 1)
            for t in targets
        ),
        *(Example(a.prompt, a.tokens, 1 / held, 0, reference_logprobs=a.logprobs) for a in anchors),
    ]
