"""The loss against figures worked out by hand, and the update that follows from it."""

import math

import pytest
import torch

from ratoon.backends.torch.loss import Loss
from ratoon.core.backend import Example, Update
from ratoon.core.errors import RunError

PROBABILITIES = [0.6, 0.3, 0.1]


def loss_and_slope(example, **settings):
    """The loss of drawing token 0, and its derivative by that token's logit."""
    logits = torch.tensor([PROBABILITIES]).log().requires_grad_()
    first = torch.tensor([0])
    loss = Loss([example], Update(0.0, **settings), torch.device("cpu"))(logits, first, first)
    loss.backward()
    return loss.item(), logits.grad[0, 0].item()


def gradient(backend):
    return torch.cat([parameter.grad.flatten() for parameter in backend.parameters.values()])


def test_a_demonstration_costs_its_weighted_negative_log_likelihood():
    result = loss_and_slope(Example((1,), (0,), weight=0.5))

    assert result == pytest.approx((-0.5 * math.log(0.6), -0.5 * 0.4))


@pytest.mark.parametrize(
    ("ratio", "advantage", "clip_eps_high", "loss", "clipped"),
    [
        pytest.param(1.0, 2.0, 0.2, -2.0, False, id="fresh"),
        pytest.param(1.5, 2.0, 0.2, -2.4, True, id="good and already raised"),
        pytest.param(0.7, -2.0, 0.2, 1.6, True, id="bad and already lowered"),
        pytest.param(0.7, 2.0, 0.2, -1.4, False, id="good but lowered"),
        pytest.param(1.5, -2.0, 0.2, 3.0, False, id="bad but raised"),
        pytest.param(1.3, 2.0, 0.4, -2.6, False, id="within a higher clip"),
        pytest.param(1.5, 2.0, 0.4, -2.8, True, id="beyond a higher clip"),
        pytest.param(0.7, -2.0, 0.4, 1.6, True, id="a higher clip leaves the lower"),
    ],
)
def test_the_ratio_is_clipped_only_on_the_side_that_the_advantage_pushes_to(
    ratio, advantage, clip_eps_high, loss, clipped
):
    example = Example((1,), (0,), 1.0, advantage, sampled_logprobs=(math.log(0.6 / ratio),))

    result = loss_and_slope(example, clip_eps=0.2, clip_eps_high=clip_eps_high)

    assert result == pytest.approx((loss, 0 if clipped else loss * 0.4), abs=1e-5)


@pytest.mark.parametrize("reference", [0.3, 0.6, 0.9])
def test_the_kl_penalty_pulls_towards_the_reference(reference):
    example = Example((1,), (0,), 1.0, advantage=0.0, reference_logprobs=(math.log(reference),))

    loss, slope = loss_and_slope(example, kl_weight=0.1)

    ratio = reference / 0.6
    assert loss == pytest.approx(0.1 * (ratio - 1 - math.log(ratio)), abs=1e-6)
    assert slope == pytest.approx(0.1 * (1 - ratio) * 0.4, abs=1e-6)


def test_the_entropy_bonus_pulls_the_likeliest_token_down():
    entropy = -sum(p * math.log(p) for p in PROBABILITIES)

    loss, slope = loss_and_slope(Example((1,), (0,), 1.0, advantage=0.0), entropy_bonus=0.1)

    assert loss == pytest.approx(-0.1 * entropy, abs=1e-6)
    assert slope == pytest.approx(0.1 * 0.6 * (entropy + math.log(0.6)), abs=1e-6)


def test_the_temperature_reshapes_the_whole_distribution():
    loss, _ = loss_and_slope(Example((1,), (0,), 1.0), temperature=0.5)

    assert loss == pytest.approx(-math.log(0.36 / (0.36 + 0.09 + 0.01)), abs=1e-6)


def test_policies_that_disagree_wildly_leave_the_loss_finite():
    example = Example((1,), (0,), 1.0, -1.0, (-500.0,), reference_logprobs=(-500.0,))

    assert all(map(math.isfinite, loss_and_slope(example, kl_weight=0.1)))


def test_unequal_micro_batches_give_the_update_of_one_batch(make_backend):
    """A mean of means would count 5 tokens as much as 500, or drop the short last pass."""
    long = tuple(n % 250 for n in range(500))
    examples = [Example((1,), long, 1 / 505), Example((2,), (3, 4, 5, 6, 7), 1 / 505)]
    whole, split = make_backend(token_budget=4096), make_backend(token_budget=500)

    expected = whole.train_step(examples, Update(1e-3))
    result = split.train_step(examples, Update(1e-3))

    assert result.loss == pytest.approx(-sum(map(sum, expected.logprobs)) / 505, abs=1e-4)
    torch.testing.assert_close(gradient(split), gradient(whole), atol=1e-5, rtol=0)


def test_the_gradient_is_scaled_down_to_the_limit_and_reported_as_it_was(make_backend):
    backend, examples = make_backend(), [Example((1, 2), (3, 4), 1.0)]
    free = backend.train_step(examples, Update(0.0, max_grad_norm=0))
    unclipped = gradient(backend)

    limited = backend.train_step(examples, Update(0.0, max_grad_norm=0.5))

    assert limited.grad_norm == free.grad_norm == pytest.approx(unclipped.norm().item(), rel=1e-4)
    assert free.grad_norm > 1
    torch.testing.assert_close(gradient(backend), unclipped * 0.5 / free.grad_norm)


def test_a_gradient_that_is_not_finite_is_an_error_and_changes_no_weight(make_backend):
    backend, examples = make_backend(), [Example((1, 2), (3, 4), weight=math.inf)]
    before = backend.logprobs(examples)

    with pytest.raises(RunError, match="not finite"):
        backend.train_step(examples, Update(1e-3))

    assert backend.logprobs(examples) == before
