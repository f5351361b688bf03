"""Decoding from recordings, which see only what changes inside the memory they were made on."""

from dataclasses import replace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from ratoon.backends.torch import graphs
from ratoon.core.backend import BASE, CURRENT, Request, Sampling
from tests.backends.support import flat
from tests.backends.test_engines import batch
from tests.backends.test_turns import next_turn, update

REQUESTS = [Request(example.prompt, seed) for seed, example in enumerate(batch()[:12])]
SAMPLING = Sampling(10, temperature=0.3, stop_tokens=tuple(range(0, 250, 6)))


def trace(step):
    """Like a CUDA graph, this replays kernels on the same memory, and no Python between them."""
    step()
    traced = make_fx(step)()
    for node in traced.graph.find_nodes(op="get_attr"):
        memory = getattr(traced, node.target).detach()
        delattr(traced, node.target)
        setattr(traced, node.target, memory)
    return traced


@pytest.fixture
def make_pair(make_backend, as_on_a_gpu, monkeypatch):
    """Builds a backend that records and one that does not. The lists gain a step's rows."""
    recorded, replayed = [], []

    def make(architecture="llama", flash_precision=torch.float32, **options):
        pair = [make_backend(architecture, cuda_graphs=on, **options) for on in (True, False)]
        record = graphs.record
        if pair[0].engine.model.device.type == "cpu":
            as_on_a_gpu(flash_precision)
            record = trace

        def counted(step):
            replay, rows = record(step), step.args[-1].shape[1]
            recorded.append(rows)
            return lambda: replayed.append(rows) or replay()

        monkeypatch.setattr(graphs, "record", counted)
        return pair, recorded, replayed

    return make


def agreed(pair, requests, sampling=SAMPLING, version=CURRENT):
    ours, expected = (backend.sample(requests, sampling, version=version) for backend in pair)
    assert [answer.tokens for answer in ours] == [answer.tokens for answer in expected]
    assert flat(a.logprobs for a in ours) == pytest.approx(
        flat(a.logprobs for a in expected), abs=2e-4
    )
    return ours


@pytest.mark.parametrize(
    ("architecture", "flash_precision"),
    [("partly_sliding", torch.float32), ("gpt2", None), ("linear_attention", torch.float32)],
)
def test_each_size_of_step_is_recorded_once_for_all_turns(make_pair, architecture, flash_precision):
    pair, recorded, replayed = make_pair(architecture, flash_precision, tuning="full")

    answers = agreed(pair, REQUESTS)
    first = replayed.copy()
    agreed(pair, next_turn(REQUESTS, answers)[:7], replace(SAMPLING, max_tokens=4))

    assert recorded == [16, 8]
    going = [sum(len(answer.tokens) > n for answer in answers) for n in range(1, len(first) + 1)]
    assert first == [16 if rows > 8 else 8 for rows in going]


def test_a_recording_follows_the_weights_and_each_version_has_its_own(make_pair):
    pair, recorded, _ = make_pair(cache_tokens=300)
    few, short = REQUESTS[3:9], replace(SAMPLING, max_tokens=4)
    before = agreed(pair, few, short)
    for backend in pair:
        backend.freeze("old")
        update(backend, None)

    assert agreed(pair, few, short) != before
    assert len(recorded) == 1
    for version in "old", CURRENT, "old":
        agreed(pair, few, short, version)
    assert len(recorded) == 2
    agreed(pair, few, short, BASE)
    agreed(pair, REQUESTS[:6], short, "old")  # in two waves, of which one outgrows the memory
    assert len(recorded) == 4


def test_a_recording_under_autocast_follows_the_weights(make_pair):
    (backend, _), recorded, _ = make_pair(
        "llama", torch.bfloat16, tuning="full", precision="bfloat16"
    )
    backend.sample(REQUESTS[9:], Sampling(4))
    update(backend, None)

    answers = backend.sample(REQUESTS[9:], Sampling(4))

    turns = [replace(batch()[9], tokens=answer.tokens) for answer in answers]
    assert len(recorded) == 1
    assert flat(a.logprobs for a in answers) == pytest.approx(
        flat(backend.logprobs(turns)), abs=0.2
    )
