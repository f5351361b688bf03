"""Learners that share an update, here in one process. Runs on Ray are in test_cluster_runs.py."""

import pickle
from itertools import chain, cycle

import numpy as np
import pytest

from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.backend import CURRENT, Continuation, Example, Update
from ratoon.integrations.ray.learners import ParallelBackend, Replica, split


class Nearby:
    """A crew whose arguments and results are copied, as between processes."""

    def __init__(self, replicas):
        self.size, self._turns = len(replicas), cycle(replicas)

    def share(self, value):
        return pickle.loads(pickle.dumps(value))

    def start(self, work, *arguments):
        result = self.share(work(next(self._turns), *arguments))
        return lambda: result


@pytest.mark.parametrize(("learners", "prompts"), [(2, 3), (3, 5), (6, 1)])
def test_several_learners_make_the_updates_of_one(tiny_model, learners, prompts):
    def load(seed=0):
        return TorchBackend(TorchSettings(model=tiny_model, seed=seed))

    alone, first = load(), load()
    shared = ParallelBackend(first, Nearby([Replica(load(n)) for n in range(1, learners)]))
    examples = [
        Example((9, 8, 20 - n, 5), tuple(range(30 + m, 32 + 4 * m)), 0.1 + n, m - 0.7)
        for m in range(3)
        for n in range(prompts)
    ]
    for backend in (alone, shared):
        backend.freeze("start")
    for _ in range(3):
        one, many = (b.train_step(examples, Update(1e-3)) for b in (alone, shared))
        assert (many.loss, many.grad_norm) == pytest.approx((one.loss, one.grad_norm), rel=1e-4)
        assert [*chain(*many.logprobs)] == pytest.approx([*chain(*one.logprobs)], abs=1e-4)
        one, many = (b.logprobs(examples, version="start") for b in (alone, shared))
        assert [*chain(*many)] == pytest.approx([*chain(*one)], abs=1e-4)
    for name, weight in alone.weights(CURRENT).items():
        np.testing.assert_allclose(first.weights(CURRENT)[name], weight, atol=2e-5)


def test_the_answers_to_a_prompt_stay_with_one_learner():
    items = [Continuation((n,) * 100, (m,) * 10) for m in range(8) for n in range(4)]
    shares = [{items[index].prompt[0] for index in share} for share in split(items, 2)]
    assert shares == [{0, 1}, {2, 3}]
