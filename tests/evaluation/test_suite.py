"""Scoring a policy on fixed problems."""

from dataclasses import replace
from statistics import fmean

import pytest

from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.episodes import Chat, Outcome, Problem
from ratoon.core.errors import TaskError
from ratoon.evaluation.evaluator import BATCH, Evaluator
from tests.rollout.scripted import QUESTION, Played, scripted_player


async def fail_on_request(problem, policy):
    await policy(QUESTION)
    if problem.id == "broken":
        raise TimeoutError("out of retries")
    return float(problem.id)


def evaluate(loop, task, problems):
    return Evaluator(scripted_player(loop, task), problems, seed=0).evaluate()


def test_one_failed_rollout_is_counted_beside_the_score_and_ends_nothing(loop, caplog):
    result = evaluate(loop, Played(fail_on_request), [Problem(n) for n in ("2", "broken", "4")])

    assert (result.score, result.n, result.failed) == (3, 2, 1)
    assert "1 of 3 got no score. The first, broken: TimeoutError: out of retries" in caplog.text


def test_a_suite_without_any_score_is_an_error_that_gives_the_cause(loop):
    with pytest.raises(TaskError, match=r"None of 1 problems.*out of retries"):
        evaluate(loop, Played(fail_on_request), [Problem("broken")])


def test_each_problem_meets_its_own_randomness_and_the_same_every_time(loop):
    async def play(problem, policy):
        return problem.seed % 10**12

    problems = [Problem(str(n)) for n in range(BATCH + 5)]

    first, second = (evaluate(loop, Played(play), problems) for _ in range(2))

    assert first == second
    assert len({trial.value for trial in first.trials}) == len(problems)


def test_always_choosing_the_common_label_scores_chance_whatever_the_reward(loop):
    async def play(problem, policy):
        return Outcome(0.8, prediction="IGNORE")

    problems = [Problem(str(n), label="IGNORE" if n else "RESPOND") for n in range(10)]

    assert evaluate(loop, Played(play, "balanced accuracy"), problems).score == 0.5


def test_loss_per_token_weighs_each_answer_by_its_length(loop, tiny_model):
    backend = TorchBackend(TorchSettings(model=tiny_model, tuning="none"))
    player = replace(scripted_player(loop, Played(None, "loss per token")), sampler=backend)
    chats = [Chat((*QUESTION, {"role": "assistant", "content": t})) for t in ("y", "a longer one")]

    result = Evaluator(player, [Problem("", demonstration=chat) for chat in chats], 0).evaluate()

    short, long = backend.logprobs([turn for c in chats for turn in player.renderer.turns(c)])
    assert result.score == pytest.approx(-fmean(short + long))


def test_a_rollout_that_the_metric_cannot_read_fails_alone(loop):
    async def play(problem, policy):
        return Outcome(1.0, profit=None if problem.id == "broken" else 5.0)

    result = evaluate(loop, Played(play, "mean profit"), [Problem("fine"), Problem("broken")])

    assert (result.score, result.failure_rate) == (5, 0.5)


def test_more_rollouts_of_the_same_problems_do_not_narrow_the_interval(loop):
    player = scripted_player(loop, Played(fail_on_request))
    problems = [Problem(str(n)) for n in range(8)]

    once, often = (Evaluator(player, problems, 0, samples).evaluate() for samples in (1, 5))

    assert (once.n, often.n) == (8, 40)
    assert often.interval == pytest.approx(once.interval)
