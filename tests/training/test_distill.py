"""On-policy distillation between tiny models."""

import math
import shutil
from types import SimpleNamespace

import pytest

import ratoon
from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.backend import Continuation, Update
from ratoon.core.episodes import Episode, Group, Problem, Turn
from ratoon.rollout.sources import RecordedSource
from ratoon.training.algorithms.distill import Distill
from tests.models import make_tokenizer
from tests.runs import metrics, repeatable_metrics, weights, write_jsonl


@pytest.fixture
def distill(sft, tiny_models, tmp_path):
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": f"Q{n}"} for n in range(30)])
    return sft | {"data": prompts, "method": "distill", "teacher": tiny_models("wide")}


def test_each_token_has_the_advantage_that_the_teacher_gives_it(backend, tiny_models, monkeypatch):
    teacher = TorchBackend(TorchSettings(model=tiny_models("wide"), tuning="none"))
    prompt, tokens, allowed = (5, 9), (20, 21, 22), ((20, 30), (21,), (22, 31))

    def among_allowed(model, place):
        before = prompt + tokens[:place]
        pair = [Continuation(before, (token,)) for token in allowed[place]]
        logprobs = [each for (each,) in model.logprobs(pair, temperature=0.7)]
        return logprobs[0] - math.log(sum(map(math.exp, logprobs)))

    own, taught = ([among_allowed(model, at) for at in range(3)] for model in (backend, teacher))
    turn = Turn(prompt, tokens, tuple(own), allowed=allowed)
    episodes = Episode((turn,), ()), Episode((turn, turn), (), error="It failed.")
    source = RecordedSource([Group(Problem("p"), episodes)], 0)
    seen, train_step = [], backend.train_step
    monkeypatch.setattr(backend, "train_step", lambda e, u: seen.extend(e) or train_step(e, u))
    step = Distill(temperature=0.7).taught_by(teacher).step(backend, source, 1, Update(1e-3))

    leads = [theirs - ours for theirs, ours in zip(taught, own, strict=True)]
    (example,) = seen
    assert example.advantages == pytest.approx(leads, abs=1e-4)
    assert step.metrics["teacher_kl"] == pytest.approx(-sum(leads) / 2, abs=1e-4)
    assert step.metrics["logprob_gap"] < 1e-4
    for place in (0, 2):
        assert (among_allowed(backend, place) > own[place]) == (leads[place] > 0)


def test_a_token_is_held_against_the_other_answers_at_its_place(backend, monkeypatch):
    turns = [Turn((5,), tokens, (-1.0,) * len(tokens)) for tokens in [(6, 7), (8,), (9,)]]
    teacher = SimpleNamespace(logprobs=lambda *_, **__: [(-2.0, -4.0), (-9.0,), (-11.0,)])
    source = RecordedSource([Group(Problem("p"), tuple(Episode((t,), ()) for t in turns))], 0)
    seen, train_step = [], backend.train_step
    monkeypatch.setattr(backend, "train_step", lambda e, u: seen.extend(e) or train_step(e, u))
    Distill().taught_by(teacher).step(backend, source, 1, Update(1e-3))
    assert [example.advantages for example in seen] == [(8, -3), (-2.5,), (-5.5,)]


def test_without_a_reward_the_test_is_the_divergence_which_is_zero_from_oneself(distill, run):
    result = ratoon.train(**distill | {"teacher": distill["model"], "steps": 1}, output=run)
    assert result.evidence.last.metric == "divergence from the teacher"
    assert result.before == pytest.approx(0, abs=1e-3)
    assert metrics(run)[0]["teacher_kl"] == pytest.approx(0, abs=1e-4)


def test_one_episode_of_a_problem_is_enough_unless_rewards_are_compared(distill, grpo, run):
    ratoon.train(**distill | {"steps": 1, "batch_size": 3, "group_size": 1}, output=run)
    (line,) = metrics(run)
    assert (line["num_samples"], line["train/successful_steps"]) == (3, 1)
    with pytest.raises(ratoon.ConfigError, match="--group-size must be at least 2"):
        ratoon.train(**grpo | {"group_size": 1})


def test_a_student_nears_its_teacher_over_several_turns_with_no_reward(distill, sft_run):
    async def talk(problem, policy):
        messages = [{"role": "user", "content": f"Q{problem.seed % 30}"}]
        first = await policy(messages, labels=["no", "yes", "maybe"])
        await policy([*messages, first.message, *messages], labels=["no", "yes", "maybe"])

    own = {"task": talk, "data": None, "test_by_teacher": True, "eval_size": 30, "max_tokens": 8}
    result = ratoon.train(
        **distill
        | own
        | {"teacher": str(sft_run.output), "steps": 8, "output": distill["data"].parent / "run"}
    )
    assert result.after < result.before / 2
    assert result.gain > 0
    assert metrics(result.output)[0]["num_samples"] == 4 * 8 * 2
    assert not result.warnings


def test_a_resumed_run_ends_with_the_same_weights(distill, grpo, tmp_path):
    both = {"method": "sft+distill", "teacher": distill["teacher"], "lr_scheduler": "constant"}
    settings = grpo | both | {"steps": None, "sft_steps": 1, "validate_every": 0}
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    result = ratoon.train(**settings, distill_steps=2, output=whole)
    ratoon.train(**settings, distill_steps=1, output=parts)
    ratoon.train(output=parts, resume=True, distill_steps=2)
    assert result.evidence.last.metric == "mean reward"
    assert weights(parts) == weights(whole)
    assert repeatable_metrics(parts) == repeatable_metrics(whole)


def test_an_unfit_teacher_is_refused_before_any_weights_load(distill, tmp_path, monkeypatch):
    other = shutil.copytree(distill["teacher"], tmp_path / "other")
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["another"])
    tokenizer.save_pretrained(other)
    monkeypatch.setattr(TorchBackend, "__init__", None)
    for change, message in [
        ({"teacher": str(other)}, "another tokenizer.*--method sft"),
        ({"teacher": "http://127.0.0.1:9/v1#big"}, "log-probabilities.*--method sft"),
        ({"teacher": None}, "needs --teacher"),
        ({"eval_temperature": 0}, "raise --eval-temperature"),
    ]:
        with pytest.raises(ratoon.ConfigError, match=message):
            ratoon.train(**distill | change)
