"""Steps that learn from live and logged groups at once."""

import json
from dataclasses import replace
from fractions import Fraction
from itertools import accumulate

import pytest

from ratoon.core.backend import Update
from ratoon.core.episodes import Episode, Group, Outcome, Problem, Turn
from ratoon.rollout.sources import RecordedSource
from ratoon.training.algorithms.grpo import Grpo
from ratoon.training.metrics import diagnose
from ratoon.training.offline import Hybrid, Outcomes

UPDATE = Update(1e-2)


def groups(name, count, length=1, sampled=False, paid=1):
    """A source of groups in which the first of two answers is the better."""

    def episode(token, reward):
        turn = Turn((1, 2), (token,) * length, (-5.0,) * length if sampled else None)
        return Episode((turn,), (), Outcome(reward))

    pair = episode(4, paid), episode(5, 0)
    return RecordedSource([Group(Problem(f"{name}-{n}"), pair) for n in range(count)], seed=0)


def hybrid(ratio, kl_weight=0.0, length=1):
    online, logs = Grpo(kl_weight=kl_weight), groups("logged", 3, length)
    return Hybrid(online=online, offline=Outcomes(), logs=logs, hybrid_online_ratio=ratio)


def names(step):
    return [group.problem.id for group in step.groups]


@pytest.fixture
def updates(backend, monkeypatch):
    """The examples of each update."""
    seen, train_step = [], backend.train_step
    monkeypatch.setattr(backend, "train_step", lambda e, u: seen.append(e) or train_step(e, u))
    return seen


@pytest.mark.parametrize("ratio", ["0", "0.2", "0.35", "1"])
def test_the_ratio_is_exact_although_batches_and_epochs_do_not_divide_by_it(
    backend, updates, ratio
):
    method, live = hybrid(float(ratio)), groups("live", 2, sampled=True)

    steps = [method.step(backend, live, 4, UPDATE) for _ in range(10)]

    counts = [sum(name.startswith("live") for name in names(step)) for step in steps]
    errors = [total - 4 * n * Fraction(ratio) for n, total in enumerate(accumulate(counts), 1)]
    assert max(map(abs, errors)) <= 0.5
    assert (errors[-1], steps[-1].metrics["online_share"]) == (0, float(ratio))
    assert [step.metrics["online/groups"] for step in steps] == counts
    assert {len(step.groups) for step in steps} == {4}
    assert len(updates) == 10


def test_a_group_weighs_the_same_whatever_its_kind_and_length(backend, updates):
    hybrid(0.25, length=9).step(backend, groups("live", 2, sampled=True), 4, UPDATE)

    better = [example for example in updates[0] if example.advantage > 0]
    assert [example.sampled_logprobs is not None for example in better] == [1, 0, 0, 0]
    assert [e.weight * len(e.tokens) for e in better] == pytest.approx([1 / 8] * 4)


def pulls(examples):
    """How hard each better answer is pulled up."""
    return [e.weight * e.advantage * len(e.tokens) for e in examples if e.advantage > 0]


@pytest.mark.parametrize("paid", [0.01, 100])
def test_unscaled_live_rewards_and_logs_in_other_units_do_not_drown_each_other(
    backend, updates, paid
):
    def make():
        online, logs = Grpo(kl_weight=0, scale_rewards=False), groups("logged", 3, paid=7)
        return Hybrid(online=online, offline=Outcomes(), logs=logs, hybrid_online_ratio=0.25)

    method, restored, live = make(), make(), groups("live", 2, sampled=True, paid=paid)
    method.step(backend, live, 2, UPDATE)
    restored.restore(json.loads(json.dumps(method.state())))
    step = restored.step(backend, live, 2, UPDATE)

    played, logged = pulls(updates[0])
    assert 0.5 < logged / played < 2
    assert pulls(updates[1]) == [logged, logged]
    assert step.metrics["offline/scale"] == pytest.approx(paid / 2)


def test_the_entropy_bonus_leaves_logged_answers_alone(make_backend):
    def loss(bonus):
        method = replace(hybrid(0), online=Grpo(kl_weight=0, entropy_bonus=bonus))
        return method.step(make_backend(), groups("live", 1), 2, UPDATE).metrics["loss"]

    assert loss(0.15) == loss(0)


def test_only_live_answers_have_a_kl_term_and_each_kind_has_its_metrics(backend, live, updates):
    method = hybrid(0.5, kl_weight=0.1)
    method.begin(backend)

    metrics = method.step(backend, live(backend), 2, UPDATE).metrics

    assert [e.reference_logprobs is not None for e in updates[0]] == [True] * 8 + [False] * 2
    assert (metrics["online/num_samples"], metrics["offline/num_samples"]) == (8, 2)
    assert metrics["avg_score"] == metrics["online/avg_score"]
    assert metrics["offline/neg_advantage_mean"] == pytest.approx(-(0.5**0.5))
    assert metrics["kl"] == pytest.approx(0, abs=1e-8)


def test_a_restored_method_keeps_the_remainder_and_its_place_in_the_logs(backend):
    original, restored, live = hybrid(0.2), hybrid(0.2), groups("live", 1, sampled=True)
    original.step(backend, live, 2, UPDATE)

    restored.restore(json.loads(json.dumps(original.state())))

    expected = names(original.step(backend, live, 2, UPDATE))
    assert names(restored.step(backend, live, 2, UPDATE)) == expected
    assert expected[0] == "live-0"


def test_resampled_prompts_do_not_stand_in_for_the_live_tasks_reward(backend, live):
    method = hybrid(0)
    method = replace(method, offline=method.online, logs=live(backend))

    metrics = method.step(backend, groups("live", 1), 1, UPDATE).metrics

    assert "avg_score" not in metrics
    assert metrics["offline/avg_score"] > 0


def test_one_tied_group_among_steps_that_played_nothing_is_no_trouble():
    logged, tied = {"online/groups": 0, "tied_share": None}, {"online/groups": 1, "tied_share": 1}

    assert diagnose([logged, logged, tied]) == {}
    assert "tied" in diagnose([tied, logged] * 3)
