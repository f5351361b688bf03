"""What one step of supervised training or of GRPO does to a real, tiny model."""

import math
from dataclasses import replace
from statistics import fmean

import pytest

from ratoon.core.backend import Continuation, Example, Update
from ratoon.core.episodes import Episode, Group, Outcome, Problem, Turn
from ratoon.rollout.sources import RecordedSource
from ratoon.training.algorithms.base import StepRecord
from ratoon.training.algorithms.grpo import Grpo
from ratoon.training.algorithms.sft import Sft

PROMPT = (1, 2, 3)
UPDATE = Update(1e-2)


def episode(backend, reward, *answers, cut_off=False):
    """An episode as if the backend had just drawn these answers."""
    scored = backend.logprobs([Continuation(PROMPT, answer) for answer in answers])
    turns = (Turn(PROMPT, *pair, cut_off) for pair in zip(answers, scored, strict=True))
    return Episode(tuple(turns), (), Outcome(reward))


def rewarded(backend, *rewards):
    """A group whose members each answered with a token of their own."""
    return [episode(backend, reward, (10 + member,)) for member, reward in enumerate(rewards)]


def source(*groups):
    """Deals the groups in this order, which one family ensures."""
    problem = Problem("only")
    return RecordedSource([Group(problem, tuple(group)) for group in groups], seed=0)


def grpo_step(backend, *groups, batch_size=None, **options):
    method = Grpo(kl_weight=0, **options)
    return method.step(backend, source(*groups), batch_size or len(groups), UPDATE)


def drift(backend):
    """Move the model away from where it is, as an earlier stage would."""
    for _ in range(3):
        backend.train_step([Example(PROMPT, (7, 8), weight=0.5)], UPDATE)


def test_supervised_loss_is_the_mean_over_tokens_and_not_over_examples(backend):
    short, long = episode(backend, None, (4,)), episode(backend, None, tuple(range(20)))

    step = Sft().step(backend, source([short], [long]), 2, UPDATE)

    logprobs = short.turns[0].logprobs + long.turns[0].logprobs
    assert step.metrics["loss"] == pytest.approx(-fmean(logprobs), abs=1e-4)


def test_a_step_makes_the_better_answer_likelier_and_the_worse_one_less_so(backend):
    before = rewarded(backend, 1, 0)

    grpo_step(backend, before)

    better, worse = (
        new.turns[0].logprobs[0] - old.turns[0].logprobs[0]
        for old, new in zip(before, rewarded(backend, 1, 0), strict=True)
    )
    assert better > 0 > worse


def test_an_episode_counts_once_in_the_baseline_however_many_turns_it_has(backend):
    group = [episode(backend, 1, (4,), (5,), (6,)), episode(backend, 0, (7,))]

    metrics = grpo_step(backend, group, scale_rewards=False).metrics

    assert metrics["avg_score"] == 0.5
    assert (metrics["pos_advantage_mean"], metrics["neg_advantage_mean"]) == (0.5, -0.5)
    assert metrics["loss"] == pytest.approx(-(3 * 0.5 - 0.5) / 4, abs=1e-4)


@pytest.mark.parametrize(("scale", "advantage"), [(True, math.sqrt(0.5)), (False, 5.0)])
def test_scale_rewards_divides_by_the_groups_deviation(backend, scale, advantage):
    step = grpo_step(backend, rewarded(backend, 10, 0), scale_rewards=scale)

    assert step.metrics["pos_advantage_mean"] == pytest.approx(advantage)


def test_an_episode_without_a_score_is_counted_but_not_trained(backend):
    metrics = grpo_step(backend, rewarded(backend, -1, -3, None)).metrics

    assert (metrics["avg_score"], metrics["num_samples"]) == (-2, 2)
    assert metrics["unscored_share"] == pytest.approx(1 / 3)


def test_a_tied_batch_makes_no_update_even_with_momentum_left_over(backend):
    drift(backend)
    tied = rewarded(backend, 0.35, 0.35, None)

    step = grpo_step(backend, tied)

    assert (step.updated, step.metrics["tied_share"]) == (False, 1)
    assert rewarded(backend, 0.35, 0.35, None) == tied


def test_a_tied_group_is_not_computed_but_counts_in_the_mean_over_tokens(make_backend):
    first, second = make_backend(), make_backend()

    alone = grpo_step(first, rewarded(first, 1, 0)).metrics
    diluted = grpo_step(second, rewarded(second, 1, 0), rewarded(second, 1, 1)).metrics

    assert (diluted["num_samples"], diluted["tied_share"]) == (2, 0.5)
    assert diluted["train/grad_norm"] == pytest.approx(alone["train/grad_norm"] / 2, rel=1e-4)


@pytest.mark.parametrize(("refill", "drawn", "trained"), [(0, 2, 2), (1, 3, 2), (5, 4, 4)])
def test_tied_groups_are_replaced_until_the_batch_is_full_or_the_draws_run_out(
    backend, refill, drawn, trained
):
    tied, useful = rewarded(backend, 1, 1), rewarded(backend, 1, 0)

    step = grpo_step(backend, useful, tied, tied, useful, useful, batch_size=2, refill_tied=refill)

    assert (len(step.groups), step.metrics["num_samples"]) == (drawn, trained)


@pytest.mark.parametrize(("mask", "loss"), [(False, -(0.5 - 3 * 0.5) / 4), (True, -0.5)])
def test_mask_cut_off_leaves_unfinished_answers_out_of_the_loss(backend, mask, loss):
    group = [episode(backend, 1, (4,)), episode(backend, 0, (5, 6, 7), cut_off=True)]

    step = grpo_step(backend, group, mask_cut_off=mask, scale_rewards=False)

    assert step.metrics["loss"] == pytest.approx(loss, abs=1e-4)


def test_a_batch_that_is_all_masked_makes_no_update(backend):
    group = [episode(backend, reward, (4,), cut_off=True) for reward in (1, 0)]

    assert not grpo_step(backend, group, mask_cut_off=True).updated


@pytest.mark.parametrize(("updates", "share"), [(1, 0), (2, 1 / 2), (4, 3 / 4)])
def test_only_later_updates_on_one_batch_are_clipped(backend, updates, share):
    step = grpo_step(backend, rewarded(backend, 1, 0), updates_per_batch=updates)

    assert step.metrics["clipped_share"] == share


def test_fresh_answers_have_ratio_one_and_no_kl_at_the_sampling_temperature(backend, live):
    """Drawn at 0.7 but scored at 1, by the policy or the reference, they would have neither."""
    method = Grpo(kl_weight=0.1, temperature=0.7)
    method.begin(backend)

    metrics = method.step(backend, live(backend, temperature=0.7), 2, UPDATE).metrics

    assert metrics["logprob_gap"] == pytest.approx(0, abs=1e-4)
    assert metrics["kl"] == pytest.approx(0, abs=1e-8)


def chose(backend, reward, token, forced):
    """An episode that drew one of two tokens, and was then given some more."""
    turn = Turn(PROMPT, (token, *[9] * forced), allowed=((7, 10), *[(9,)] * forced))
    turn = replace(turn, logprobs=backend.logprobs([turn])[0])
    return Episode((turn,), (), Outcome(reward))


def test_forced_tokens_do_not_dilute_entropy_kl_or_any_other_mean_over_tokens(make_backend):
    def measured(forced):
        backend, method = make_backend(), Grpo(kl_weight=0.1, updates_per_batch=2)
        method.begin(backend)
        drift(backend)
        group = [chose(backend, 1, 10, forced), chose(backend, 0, 7, forced)]
        metrics = method.step(backend, source(group), 1, UPDATE).metrics
        return [metrics[n] for n in ("entropy", "kl", "logprobs_mean", "train/pos_logp")]

    assert measured(forced=9) == pytest.approx(measured(forced=0), rel=1e-3)


def test_a_batch_without_a_choice_makes_no_update_and_has_no_entropy(backend):
    method, turn = Grpo(kl_weight=0.1), Turn(PROMPT, (9,), (0.0,), allowed=((9,),))
    method.begin(backend)
    group = [Episode((turn,), (), Outcome(reward)) for reward in (0, 1)]

    step = method.step(backend, source(group), 1, UPDATE)

    assert (step.updated, step.metrics["entropy"]) == (False, None)


def test_the_reference_is_the_policy_that_the_stage_began_as_and_not_the_base(backend, live):
    drift(backend)
    method, groups = Grpo(kl_weight=0.1), live(backend)
    method.begin(backend)

    first, second = (method.step(backend, groups, 2, UPDATE).metrics["kl"] for _ in range(2))

    assert first == pytest.approx(0, abs=1e-8)
    assert second > 0.01


def test_the_kl_weight_falls_below_its_target_rises_above_it_and_is_restored(backend, live):
    method, groups = Grpo(kl_weight=1.0, kl_target=1e-3), live(backend)
    method.begin(backend)

    used = [method.step(backend, groups, 2, UPDATE).metrics["kl_weight"] for _ in range(2)]
    resumed = Grpo(kl_weight=1.0, kl_target=1e-3)
    resumed.restore(method.state())

    assert [*used, resumed.state()["kl_weight"]] == pytest.approx([1.0, 0.8, 0.96], abs=1e-4)


@pytest.mark.parametrize(("kl", "bound"), [(0.0, 1e-4), (1e9, 10.0)])
def test_the_adaptive_kl_weight_stays_within_bounds(kl, bound):
    method = Grpo(kl_weight=0.1, kl_target=0.01)

    for _ in range(100):
        method._note_kl(kl, StepRecord())

    assert method.state()["kl_weight"] == bound


def test_kl_above_the_limit_stops_before_the_update_even_without_a_penalty(backend, live):
    method = Grpo(kl_weight=0, kl_max=0.01)
    method.begin(backend)
    drift(backend)
    probe = [Continuation(PROMPT, (10,))]
    (before,) = backend.logprobs(probe)

    step = method.step(backend, live(backend), 2, UPDATE)

    assert "--kl-max" in step.stop_reason
    assert not step.updated
    assert backend.logprobs(probe) == [pytest.approx(before, abs=1e-5)]
