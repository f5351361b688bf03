"""Learners and workers that are threads, joined by real gloo. test_cluster_runs.py has Ray."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain

import pytest
import torch

from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.backend import CURRENT, Continuation, Example, Update
from ratoon.core.episodes import Episode, Group, Outcome, Problem, Turn
from ratoon.core.errors import ServiceError
from ratoon.integrations.ray.learners import ParallelBackend, Replica, by_prompt, owners
from ratoon.integrations.ray.pool import DiedError, LostError
from ratoon.integrations.ray.spread import Part, SpreadGrpo, digest
from ratoon.rollout.sources import ProblemSampler
from ratoon.rollout.summaries import first_error, rollout_lines
from ratoon.training.algorithms.grpo import Grpo

EXAMPLES = [
    Example((9, 8, 20 - n, 5), tuple(range(30 + m, 32 + 4 * m)), 0.1 + n, m - 0.7)
    for m in range(3)
    for n in range(3)
]


@dataclass
class Stored:
    parcel: bytes | None


class Threads:
    """A pool of learners. ``deaths`` names the jobs in which the last of them dies, in order."""

    remote_timeout = 600

    def __init__(self, load, size, deaths=(), has_room=True):
        self.deaths, self._load, self._has_room = [*deaths], load, has_room
        self._threads, self._jobs, self._dead = ThreadPoolExecutor(8), [], []
        self._replicas = [Replica(load(seed)) for seed in range(1, size + 1)]

    def ready(self):
        return [*self._replicas]

    def addresses(self, members):
        return ["127.0.0.1"] * (len(members) + 1)

    def fetch(self, arguments):
        if Stored(None) in arguments:
            raise LostError("Gone.")
        return [each.parcel if isinstance(each, Stored) else each for each in arguments]

    def start_each(self, members, work, dealt):
        def do(replica, arguments):
            if replica is members[-1] and self.deaths[:1] == [work.__name__]:
                self._dead.append((replica, self.deaths.pop(0)))
                replica.leave()
                raise DiedError("A learner died.")
            return work(replica, *pickle.loads(pickle.dumps(self.fetch(arguments))))

        jobs = [self._threads.submit(do, *pair) for pair in zip(members, dealt, strict=True)]
        self._jobs += jobs
        return lambda: [job.result() for job in jobs]

    def replace_the_dead(self):
        assert not wait(self._jobs, timeout=30).not_done, "a learner is stuck in a collective"
        dead, self._dead = self._dead, []
        for replica, _ in dead:
            self._replicas.remove(replica)
            self._replicas += [Replica(self._load(9))] if self._has_room else []
        return bool(dead)

    def wait_for_replacements(self):
        return self._has_room


@pytest.fixture
def load(tiny_model):
    return lambda seed=0: TorchBackend(TorchSettings(model=tiny_model, seed=seed))


@pytest.fixture
def parallel(load, monkeypatch):
    """Makes a backend of so many learners, and also gives the first."""
    stores = {}

    def in_memory(host, port, master_listen_fd=None, **_):
        """A real client would ask the DNS for its host's name."""
        if master_listen_fd is not None:
            os.close(master_listen_fd)
            stores[port] = torch.distributed.HashStore()
        return stores[port]

    monkeypatch.setattr(torch.distributed, "TCPStore", in_memory)
    with ExitStack() as stack:

        def make(learners, *faults):
            first = load()
            shared = ParallelBackend(first, Threads(load, learners - 1, *faults))
            return stack.enter_context(closing(shared)), first

        yield make


def assert_same_weights(one, other):
    torch.testing.assert_close(one.weights(CURRENT), other.weights(CURRENT), rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("learners", "examples", "faults"),
    [(2, EXAMPLES, ()), (4, EXAMPLES[:2], ()), (3, EXAMPLES, (["add_up", "logprobs"], False))],
    ids=["two", "more than examples", "lost for good"],
)
def test_several_learners_make_the_updates_of_one(load, parallel, learners, examples, faults):
    alone, (shared, first) = load(), parallel(learners, *faults)
    for backend in (alone, shared):
        backend.freeze("start")
    for _ in range(3):
        one, many = (b.train_step(examples, Update(1e-3)) for b in (alone, shared))
        assert (many.loss, many.grad_norm) == pytest.approx((one.loss, one.grad_norm), rel=1e-4)
        assert [*chain(*many.logprobs)] == pytest.approx([*chain(*one.logprobs)], abs=1e-4)
        one, many = (b.logprobs(examples, version="start") for b in (alone, shared))
        assert [*chain(*many)] == pytest.approx([*chain(*one)], abs=1e-4)
    assert_same_weights(first, alone)


def test_a_learner_that_dies_at_any_point_and_is_replaced_changes_no_bit(parallel):
    deaths = ["add_up", "differentiate", "logprobs", "follow"]
    (whole, expected), (broken, first) = parallel(4), parallel(4, deaths)
    for backend in (whole, broken):
        backend.train_step(EXAMPLES, Update(1e-3))
        backend.logprobs(EXAMPLES)
        backend.train_step(EXAMPLES, Update(1e-3))
    assert not broken._pool.deaths
    assert torch.equal(first.weights(CURRENT), expected.weights(CURRENT))


def test_work_that_keeps_killing_learners_ends_the_run_with_the_weights_unchanged(parallel):
    shared, first = parallel(2, ["differentiate"] * 3)
    before = first.weights(CURRENT)
    with pytest.raises(ServiceError, match="failed 3 times"):
        shared.train_step(EXAMPLES, Update(1e-3))
    assert torch.equal(first.weights(CURRENT), before)


def test_a_weight_that_no_learner_reached_gets_no_gradient(load):
    backend = load()
    backend.differentiate(EXAMPLES, Update(0.0))
    unreached, *others = backend.parameters.values()
    unreached.grad = None
    backend.assign_gradient(2 * backend.gradient())
    assert unreached.grad is None
    assert all(weight.grad is not None for weight in others)


def test_the_answers_to_a_prompt_stay_with_one_learner():
    items = [Continuation((n,) * 100, (m,) * 10) for m in range(8) for n in range(4)]
    order, costs = by_prompt(items)
    placed = zip(order, owners(costs, 0, sum(costs), 2), strict=True)
    assert {(items[i].prompt[0], rank) for i, rank in placed} == {(0, 0), (1, 0), (2, 1), (3, 1)}


def played(problem):
    """Problems 0 and 3 are tied, one episode fails, and only some have a part or its weight."""
    n = int(problem.id)

    def episode(m):
        turns = [Turn((9, 8, 20 - n, t), (30 + m,) * (m + 1), (-6.0,) * (m + 1)) for t in range(2)]
        parts, weights = {f"part {n % 2}": m / 4}, {"part 0": 2.0 if n == 4 else 1.0}
        if (n, m) == (5, 0):
            return Episode((), (), error="It broke.")
        return Episode(tuple(turns), (), Outcome(m * (n % 3), parts, weights=weights))

    return Group(problem, tuple(map(episode, range(3))))


class Source:
    """With ``grpo``, workers play two problems each, and so many of their parcels are lost."""

    def __init__(self, grpo=None, losses=0):
        self.order = ProblemSampler([Problem(str(n)) for n in range(7)], 0, curriculum=True)
        self.losses, self._grpo = losses, grpo

    def next_groups(self, count):
        indices, _ = self.order.sample(count)
        problems = [self.order.problems[index] for index in indices]
        jobs = (problems[at : at + 2] for at in range(0, count, 2))
        groups = [*chain(*map(self._summaries, jobs))] if self._grpo else [*map(played, problems)]
        self.order.update(indices, groups)
        return groups

    def _summaries(self, problems):
        def play():
            report, parcel = digest(self._grpo, [*map(played, problems)], ())
            self.losses -= 1
            return report, Stored(parcel if self.losses < 0 else None)

        return Part(*play(), lambda: play).groups(problems)


@pytest.mark.parametrize(
    ("settings", "learners", "deaths", "losses"),
    [
        ({"refill_tied": 1, "updates_per_batch": 2, "kl_target": 0.1}, 3, ["_differentiate"], 0),
        ({"credit": "gae", "entropy_bonus": 0.1, "kl_weight": 0.0}, 2, [], 2),
        ({"kl_max": 1e-9}, 1, [], 0),
    ],
)
def test_a_step_on_summaries_is_the_step_on_whole_groups(
    load, parallel, settings, learners, deaths, losses
):
    alone, (shared, first) = load(), parallel(learners, deaths)
    plain, spread = Grpo(**settings), SpreadGrpo(Grpo(**settings, curriculum=True))
    whole, summaries = Source(), Source(spread.grpo, losses)
    plain.begin(alone)
    spread.begin(shared)
    for _ in range(2):
        one = plain.step(alone, whole, 7, Update(1e-4))
        many = spread.step(shared, summaries, 7, Update(1e-4))

        assert many.metrics.keys() == one.metrics.keys()
        for name, value in one.metrics.items():
            if not name.startswith("seconds/"):
                assert many.metrics[name] == pytest.approx(value, rel=1e-3, abs=1e-6), name
        assert (many.updated, many.stop_reason) == (one.updated, one.stop_reason)
        for read in (rollout_lines, first_error):
            assert [*map(read, many.groups)] == [*map(read, one.groups)]
        assert not any(group.episodes for group in many.groups)
    assert summaries.order.state() == whole.order.state()
    assert spread.state() == pytest.approx(plain.state(), rel=1e-3)
    assert_same_weights(first, alone)
