"""Decoding from a recording, which sees only what changes inside tensors."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from ratoon.backends.torch import decoding
from ratoon.core.backend import Request, Sampling
from tests.backends.support import flat
from tests.backends.test_engines import batch
from tests.backends.test_turns import next_turn


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize("architecture", ["llama", "partly_sliding", "gpt2", "linear_attention"])
def test_a_recorded_step_draws_the_answers_of_an_ordinary_one(
    make_backend, monkeypatch, architecture
):
    recorded = make_backend(architecture, tuning="full")
    ordinary = make_backend(architecture, tuning="full", cuda_graphs=False)
    record, recordings = decoding.record, []
    if not recorded.engine._graphs:
        # Like a CUDA graph, a trace replays the kernels and none of the Python between them.
        recorded.engine._graphs, record = True, lambda step: make_fx(step)()
    monkeypatch.setattr(decoding, "record", lambda step: recordings.append(step) or record(step))
    requests = [Request(example.prompt, seed) for seed, example in enumerate(batch())]
    sampling = Sampling(20, temperature=0.3, stop_tokens=tuple(range(0, 250, 12)))

    ours, expected = recorded.sample(requests, sampling), ordinary.sample(requests, sampling)

    assert len(recordings) == 1
    assert [answer.tokens for answer in ours] == [answer.tokens for answer in expected]
    # The next turn goes on from what the recording left, also of the answers that ended early.
    later, once = next_turn(requests, ours), Sampling(1)
    ours, expected = ours + recorded.sample(later, once), expected + ordinary.sample(later, once)
    torch.testing.assert_close(
        flat(a.logprobs for a in ours), flat(a.logprobs for a in expected), atol=2e-4, rtol=0
    )
