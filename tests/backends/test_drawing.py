import math

import pytest
import torch

from ratoon.backends.answers import Answer
from ratoon.backends.torch import drawing
from ratoon.backends.torch.drawing import BLOCK, draw
from ratoon.core.backend import Request, Sampling
from ratoon.core.errors import RunError

ENDS = [0.0, math.nextafter(1, 0)]
SAMPLINGS = [Sampling(1, t, top_p) for t in (0.0, 0.6, 1.0) for top_p in (1e-9, 0.7, 1.0)]


@pytest.fixture(params=[drawing.in_blocks, drawing.at_once], autouse=True)
def either_devices_way(request, monkeypatch):
    monkeypatch.setattr(drawing, "in_blocks", request.param)


def plainly(logits, uniform, sampling):
    logprobs = (logits.double() / (sampling.temperature or 1)).log_softmax(-1)
    ranked, order = logprobs.exp().sort(descending=True, stable=True)
    ranked[ranked.cumsum(0) - ranked >= (sampling.top_p if sampling.temperature else 1e-9)] = 0
    sums = ranked[order.argsort()].cumsum(0)
    token = int(torch.searchsorted(sums, (1 - uniform) * sums[-1]))
    return token, pytest.approx(logprobs[token].item(), abs=1e-5)


@pytest.mark.parametrize("size", [1, 7, BLOCK, 3 * BLOCK + 5])
@pytest.mark.parametrize("samplings", [SAMPLINGS, SAMPLINGS[:3], SAMPLINGS[6:]])
def test_each_row_gets_its_own_inverse_cdf_whatever_the_batch(size, samplings):
    torch.manual_seed(0)
    logits = (2 * torch.randn(len(samplings), size)).round().bfloat16()  # with many ties
    rows = [*range(len(samplings))] * 8
    uniforms, before = torch.rand(len(rows)).tolist(), logits.clone()

    drawn = zip(*draw(logits, rows, uniforms, samplings), strict=True)

    assert logits.equal(before)
    for row, uniform, (token, logprob) in zip(rows, uniforms, drawn, strict=True):
        assert (token, logprob) == plainly(logits[row], uniform, samplings[row])
        assert draw(logits[row, None], [0], [uniform], [samplings[row]]) == ([token], [logprob])


@pytest.mark.parametrize(
    ("top_p", "counts"),
    [(1.0, [42, 140, 14, 84]), (0.7, [0, 175, 0, 105]), (0.01, [0, 280, 0, 0])],
)
def test_top_p_keeps_the_fewest_tokens_that_reach_it_in_proportion(top_p, counts):
    logits = torch.tensor([[0.15, 0.5, 0.05, 0.3]]).log()
    evenly = [(n + 0.5) / 280 for n in range(280)]

    tokens, _ = draw(logits, [0] * 280, evenly, [Sampling(1, top_p=top_p)])

    assert [tokens.count(token) for token in range(4)] == counts


@pytest.mark.parametrize("possible", [(1, 2), (BLOCK + 1, 3 * BLOCK - 2), (0, 4 * BLOCK + 2)])
def test_an_impossible_token_is_not_drawn_at_the_edge_of_a_possible_one(possible):
    logits = torch.full((1, 4 * BLOCK + 3), -math.inf)
    logits[0, possible] = 0
    uniforms = [*ENDS, 0.5, math.nextafter(0.5, 0), math.nextafter(0.5, 1)]

    tokens, _ = draw(logits, [0] * 5, uniforms, [Sampling(1)])

    assert set(tokens) == set(possible)


@pytest.mark.parametrize("sampling", [SAMPLINGS[0], *SAMPLINGS[-2:]])
@pytest.mark.parametrize("fault", [math.nan, math.inf])
def test_outputs_that_are_not_numbers_are_an_error_of_their_own_answer(sampling, fault):
    logits = torch.zeros(2, BLOCK + 2)
    logits[0, -1] = fault
    answer = Answer(Request((1,), 0), sampling, 9, str, None)

    tokens, logprobs = draw(logits, [0, 1], ENDS, [sampling] * 2)

    assert (tokens[1], logprobs[1]) == plainly(logits[1], ENDS[1], sampling)
    with pytest.raises(RunError, match="not numbers"):
        answer.extend(tokens[0], logprobs[0])
