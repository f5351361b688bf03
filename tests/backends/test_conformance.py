"""What every backend must do alike."""

import pytest

from ratoon.backends.model import ModelSetup
from ratoon.core.backend import Continuation, Example, Request, Sampling, Update
from ratoon.training.settings import TrainConfig
from tests.backends.conftest import CUDA
from tests.backends.support import flat

PROMPT, GOOD, BAD = (5, 9, 7, 12), (20, 21, 22), (30, 31)
PROBE = [Continuation(PROMPT, GOOD), Continuation(PROMPT, BAD), Continuation((8,), (9, 10, 11, 4))]
IMITATE = [Example(PROMPT, GOOD, 1 / 3)]
STEP = Update(0.003)


def load(model, backend, **settings):
    precision = None if backend == "tinker" else "float32"
    config = TrainConfig(
        model=model, backend=backend, precision=precision, lora_rank=8, lora_alpha=32, **settings
    )
    return ModelSetup(config).load(config)


@pytest.fixture(params=["cpu", CUDA, "mlx", "tinker"])
def make(request, tiny_model):
    if request.param == "tinker":
        request.getfixturevalue("on_tinker")
    return lambda **settings: load(tiny_model, request.param, **settings)


def scores(backend, **options):
    return flat(backend.logprobs(PROBE, **options))


def test_its_adapter_gives_the_same_probabilities_and_loss_on_torch(make, tiny_model, tmp_path):
    backend = make()
    untrained = scores(backend)
    assert untrained == pytest.approx(scores(load(tiny_model, "cpu")), abs=1e-3)
    for _ in range(2):
        backend.train_step(IMITATE, STEP)
    backend.export(tmp_path)
    on_torch = load(tiny_model, "cpu", adapter=tmp_path)
    assert scores(backend) == pytest.approx(scores(on_torch), abs=1e-3)
    assert scores(backend) != pytest.approx(untrained, abs=0.1)
    assert scores(make(adapter=tmp_path)) == pytest.approx(scores(on_torch), abs=1e-3)

    mixed = [
        Example(PROMPT, GOOD, 0.2, 1.5, (-1.0, -9.0, -4.0), (-3.0, -4.0, -5.0)),
        Example(PROMPT, BAD, 0.1, -1.0, (-9.0, -2.0), (-6.0, -5.0)),
        Example((8,), (9, 10), 0.3, -0.5),
        Example((8,), (11, 4), 0.1, 0.5, (-6.0, -7.0), token_advantages=(3.0, -2.0)),
    ]
    own, expected = (b.train_step(mixed, Update(1e-3, kl_weight=0.1)) for b in (backend, on_torch))
    assert own.loss == pytest.approx(expected.loss, rel=1e-3)
    assert flat(own.logprobs) == pytest.approx(flat(expected.logprobs), abs=1e-3)


@pytest.mark.parametrize("sampled", [True, False])
def test_an_update_moves_the_right_way_and_a_frozen_version_stays(make, sampled):
    backend = make()
    backend.freeze("start")
    good, bad, _ = before = backend.logprobs(PROBE)
    examples = [
        Example(PROMPT, GOOD, 0.2, 1.0, good if sampled else None),
        Example(PROMPT, BAD, 0.2, -1.0, bad if sampled else None),
    ]
    backend.train_step(examples, STEP)
    after = backend.logprobs(PROBE)
    assert sum(after[0]) > sum(good)
    assert sum(after[1]) < sum(bad)
    for _ in range(2):  # reading one version must not disturb the other
        current = scores(backend)
        assert scores(backend, version="start") == pytest.approx(flat(before), abs=1e-3)
        assert scores(backend) == pytest.approx(current, abs=1e-5)
        backend.train_step(examples, STEP)


def test_the_next_sample_uses_the_update_and_stops_where_it_should(make):
    backend = make()

    def greedy(**ends):
        return backend.sample([Request(PROMPT, 0)], Sampling(3, 0.0, **ends))[0]

    assert greedy().tokens != GOOD
    for _ in range(12):
        backend.train_step(IMITATE, Update(0.01))
    assert (greedy().tokens, greedy().cut_off) == (GOOD, True)
    for stopped in (greedy(stop_tokens=(21,)), greedy(stop=("56",))):
        assert (stopped.tokens, stopped.cut_off) == (GOOD[:2], False)


def test_each_member_has_a_seed_of_its_own_and_a_ratio_of_one(make):
    backend = make()
    requests = [Request(PROMPT, 2**40 + seed) for seed in range(4)]
    answers = backend.sample(requests, Sampling(3))
    assert len({answer.tokens for answer in answers}) == 4
    assert backend.sample(requests[2:3], Sampling(3))[0].tokens == answers[2].tokens
    scored = backend.logprobs([Continuation(PROMPT, answer.tokens) for answer in answers])
    assert flat(scored) == pytest.approx(flat(a.logprobs for a in answers), abs=1e-3)


def test_resuming_restores_the_weights_the_versions_and_the_optimizer(make, tmp_path):
    other = [Example(PROMPT, BAD, 0.5)]
    first = make()
    first.train_step(IMITATE, STEP)
    first.freeze("reference")
    first.train_step(IMITATE, STEP)
    first.save(tmp_path)
    first.train_step(other, STEP)

    resumed = make()
    resumed.load(tmp_path)
    resumed.train_step(other, STEP)
    assert scores(resumed) == pytest.approx(scores(first), abs=1e-4)
    reference = scores(first, version="reference")
    assert scores(resumed, version="reference") == pytest.approx(reference, abs=1e-4)
