"""What steps on recorded episodes do to a real, tiny model."""

import math

import pytest
import torch

from ratoon.core.backend import Continuation, Update
from ratoon.core.episodes import Episode, Group, Outcome, Problem, Turn
from ratoon.rollout.sources import RecordedSource
from ratoon.training.algorithms.dpo import Dpo
from ratoon.training.algorithms.grpo import Grpo
from ratoon.training.offline import Outcomes

PROMPT = (1, 2, 3)
UPDATE = Update(1e-2, max_grad_norm=0)


def logged(reward, *answers, praise=None, blame=None):
    shares = zip(answers, praise or [1] * len(answers), blame or [1] * len(answers), strict=True)
    turns = tuple(Turn(PROMPT, answer, praise=p, blame=b) for answer, p, b in shares)
    return Episode(turns, (), Outcome(reward))


def step(method, backend, *episodes):
    source = RecordedSource([Group(Problem("only"), episodes)], seed=0)
    return method.step(backend, source, 1, UPDATE)


def chance(backend, answer):
    return math.exp(sum(backend.logprobs([Continuation(PROMPT, answer)])[0]))


@pytest.fixture
def advantages(backend, monkeypatch):
    """The advantage that each answer had in the last update."""
    seen, train_step = {}, backend.train_step

    def spy(examples, update):
        seen.update({example.tokens: example.advantage for example in examples})
        return train_step(examples, update)

    monkeypatch.setattr(backend, "train_step", spy)
    return seen


def test_an_episodes_calls_share_its_advantage_however_many_they_are(backend, advantages):
    likelihood = chance(backend, (7,))
    long = logged(1, (4,), (5,), (6,), praise=[2, 1, 1], blame=[1, 1, 9])

    step(Outcomes(Grpo(scale_rewards=False).advantages), backend, long, logged(0, (7,)))

    expected = {(4,): 0.25, (5,): 0.125, (6,): 0.125, (7,): -0.5 * likelihood}
    assert advantages == pytest.approx(expected, rel=1e-4)


def test_a_loss_is_shared_by_blame(backend, advantages):
    first, second = chance(backend, (4,)), chance(backend, (5,))
    loser = logged(0, (4,), (5,), praise=[3, 1], blame=[1, 3])

    step(Outcomes(Grpo(scale_rewards=False).advantages), backend, logged(1, (7,)), loser)

    assert advantages[4,] / first == pytest.approx(-0.125, rel=1e-4)
    assert advantages[5,] / second == pytest.approx(-0.375, rel=1e-4)


def test_an_episode_without_a_score_is_neither_trained_nor_the_winner(backend, advantages):
    step(
        Outcomes(Grpo(scale_rewards=False).advantages),
        backend,
        logged(-1, (4,)),
        logged(-2, (5,)),
        logged(None, (6,)),
    )
    assert advantages[4,] == 0.5
    assert (6,) not in advantages


def test_long_training_against_bad_answers_keeps_what_they_share_with_the_good_one(backend):
    good, bad = (9, 9, 4, 8), [(9, 9, token, 8) for token in (5, 6, 7)]
    episodes = logged(1, good), *(logged(0, answer) for answer in bad)
    chances = []
    for _ in range(60):
        step(Outcomes(), backend, *episodes)
        chances.append(chance(backend, good))
    assert chances[-1] > 0.9 * max(chances) > 1e5 * chances[0]
    assert chances[-1] > 50 * max(chance(backend, answer) for answer in bad)


def test_dpo_begins_at_log_two_and_widens_the_margin(backend):
    method, pair = Dpo(dpo_beta=0.1), (logged(0, (6, 7, 8)), logged(1, (4, 5)))
    method.begin(backend)
    odds = chance(backend, (4, 5)) / chance(backend, (6, 7, 8))

    first = step(method, backend, *pair).metrics
    gained = math.log(chance(backend, (4, 5)) / chance(backend, (6, 7, 8)) / odds)
    second = step(method, backend, *pair).metrics

    assert first["loss"] == pytest.approx(math.log(2))
    assert second["margin"] == pytest.approx(0.1 * gained, rel=1e-3)
    assert second["loss"] < first["loss"]


def test_dpo_has_the_gradient_of_its_textbook_loss(backend, tiny_model, tmp_path):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    method, chosen, rejected = Dpo(dpo_beta=0.5), (4, 5), (6, 7, 8)
    method.begin(backend)
    at_first = math.log(chance(backend, chosen) / chance(backend, rejected))
    step(method, backend, logged(1, chosen), logged(0, rejected))
    backend.export(tmp_path)
    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    stock = PeftModel.from_pretrained(base, tmp_path, is_trainable=True)

    def logprob(answer):
        logits = stock(torch.tensor([PROMPT + answer])).logits[0, len(PROMPT) - 1 : -1]
        return logits.log_softmax(-1)[range(len(answer)), answer].sum()

    loss = -torch.nn.functional.logsigmoid(0.5 * (logprob(chosen) - logprob(rejected) - at_first))
    loss.backward()
    ours = step(method, backend, logged(1, chosen), logged(0, rejected))

    assert ours.metrics["loss"] == pytest.approx(loss.item(), rel=1e-3)
    for name, parameter in backend.parameters.items():
        expected = stock.get_parameter(f"base_model.model.{name}").grad
        torch.testing.assert_close(parameter.grad, expected, atol=1e-5, rtol=1e-3)


def test_pairs_join_best_with_worst_and_leave_out_ties_and_the_unscored():
    best, good, poor, worst = (logged(reward, (reward,)) for reward in (9, 7, 3, 1))
    others = logged(5, (5,)), logged(5, (6,)), logged(None, (2,))
    group = Group(Problem("only"), (poor, *others, best, worst, good))
    assert group.pairs() == [(best, worst), (good, poor)]


def test_episodes_that_said_the_same_are_paired_by_their_mean_reward():
    lucky, steady, unlucky = logged(5, (4,)), logged(4, (6,)), logged(-1, (4,))
    assert Group(Problem("only"), (lucky, steady, unlucky)).pairs() == [(steady, lucky)]
    assert Group(Problem("only"), (lucky, unlucky)).pairs() == []
