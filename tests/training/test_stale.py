"""Learning from answers that older weights drew.

An answer is one token of five, so an expectation over answers is an exact sum.
"""

import math
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.backend import CURRENT, Example, Update
from ratoon.core.episodes import Group, Problem
from ratoon.core.errors import RunError, ServiceError
from ratoon.training.algorithms.base import REFERENCE, StepRecord
from ratoon.training.algorithms.batch import LocalBatch
from ratoon.training.algorithms.grpo import Grpo
from ratoon.training.metrics import diagnose

CHOICES = (10, 11, 12, 13, 14)
ANSWERS = [Example((5, 6, 7), (t,), 1.0, t - 12.5, allowed=(CHOICES,)) for t in CHOICES]


@pytest.fixture
def backend(tiny_model):
    """Its versions, from the oldest: the reference, "old" and the current one."""
    backend = TorchBackend(TorchSettings(model=tiny_model))
    for version in (REFERENCE, "old"):
        backend.freeze(version)
        backend.train_step(ANSWERS, Update(4e-4))
    return backend


def chances(backend, version):
    return np.exp([logprob for (logprob,) in backend.logprobs(ANSWERS, version=version)])


def drawn_by(backend, version):
    return [
        replace(answer, weight=float(chance), sampled_logprobs=(math.log(chance),))
        for answer, chance in zip(ANSWERS, chances(backend, version), strict=True)
    ]


def test_the_ratio_turns_the_gradient_of_stale_answers_into_that_of_fresh_ones(backend):
    def gradient(examples):
        backend.differentiate(examples, Update(0.0, clip_eps=0.9, clip_eps_high=9.0))
        return backend.gradient()[: -len(backend.parameters)].numpy()

    fresh, stale = gradient(drawn_by(backend, CURRENT)), drawn_by(backend, "old")
    uncorrected = [replace(example, sampled_logprobs=None) for example in stale]

    assert np.linalg.norm(gradient(stale) - fresh) < 1e-4 * np.linalg.norm(fresh)
    assert np.linalg.norm(gradient(uncorrected) - fresh) > 1e-2 * np.linalg.norm(fresh)


def test_a_server_that_fails_between_two_updates_is_no_cause_to_save():
    batch = Mock(is_empty=False, **{"learn.side_effect": [{}, ServiceError("A learner is gone.")]})
    method = Grpo(kl_weight=0.0, updates_per_batch=2)

    with pytest.raises(RunError, match="half made"):
        method.learn(batch, Update(0.1), StepRecord())


@pytest.mark.parametrize(("limit", "updated"), [(None, True), (1.1, True), (0.9, False)])
def test_kl_and_its_limit_are_of_the_present_weights(backend, limit, updated):
    now, reference = chances(backend, CURRENT), chances(backend, REFERENCE)
    exact = float(now @ np.log(now / reference))
    old = chances(backend, "old")
    assert old @ np.log(old / reference) < exact / 2
    drawn = [e for e in drawn_by(backend, "old") for _ in range(round(2000 * e.weight))]
    batch = LocalBatch(backend, drawn)
    step = StepRecord([Group(Problem("p"), (), staleness=1)])

    Grpo(kl_weight=0.1, kl_max=limit and limit * exact).learn(batch, Update(0.0), step)

    assert step.metrics["kl"] == pytest.approx(exact, rel=0.02)
    assert step.updated == updated


@pytest.mark.parametrize(
    ("staleness", "clipped", "named"), [(2, 0.4, True), (2, 0.05, False), (0, 0.4, False)]
)
def test_a_lag_that_has_many_tokens_clipped_is_named(staleness, clipped, named):
    troubles = diagnose([{"staleness": staleness, "clipped_share": clipped}] * 3)
    assert ("--max-staleness" in troubles.get("stale", "")) == named
