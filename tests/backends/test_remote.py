"""A server that hangs, or that samples from other weights than the trainer's."""

import asyncio
import random
import signal
import threading
import time
from unittest import mock

import pytest

from ratoon.backends.agreement import disagreement
from ratoon.backends.remote import aside
from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.loading import TorchSettings
from ratoon.core.backend import Example, Request, Sampling, Update
from ratoon.core.errors import ServiceError
from ratoon.integrations.vllm import sampler as vllm


def test_ctrl_c_ends_a_request(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    async def hang():
        await asyncio.sleep(0.5)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await asyncio.sleep(60)

    started = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        aside(hang())
    assert time.monotonic() - started < 30


def test_the_last_unloading_is_not_waited_for(tmp_path, monkeypatch):
    async def tell(path, _):
        await asyncio.sleep(60 if "unload" in path else 0)

    monkeypatch.setattr(vllm, "PARTING_SECONDS", 0.1)
    monkeypatch.setattr(vllm, "leaves_base_alone", lambda _: True)
    backend = mock.Mock(context_length=10)
    sampler = vllm.VllmSampler(mock.Mock(tell=tell), backend, str, tmp_path / "v", lambda: 0)
    monkeypatch.setattr(sampler, "_check", mock.Mock())
    monkeypatch.setattr(sampler, "_draw", mock.AsyncMock(return_value=([5], [-1.0])))
    sampler.sample([Request((4,), 0)], Sampling(1))
    started = time.monotonic()
    sampler.close()
    assert time.monotonic() - started < 30
    assert not (tmp_path / "v").exists()


@pytest.mark.parametrize("ignores_adapter", [False, True])
def test_vllm_is_refused_if_it_samples_the_base_model(tiny_model, tmp_path, ignores_adapter):
    trainer = TorchBackend(settings := TorchSettings(model=tiny_model))
    served = TorchBackend(settings) if ignores_adapter else trainer

    async def draw(prompt, settings):
        asked = [Request(tuple(prompt), settings["seed"])]
        (answer,) = served.sample(asked, Sampling(settings["max_tokens"], settings["temperature"]))
        return answer.tokens, answer.logprobs

    server, updates = mock.Mock(tell=mock.AsyncMock(), error=ServiceError), 0
    sampler = vllm.VllmSampler(server, trainer, str, tmp_path / "v", lambda: updates)
    sampler._draw = draw
    greedy = [Request((5, 6), 0)], Sampling(8, temperature=0.0)
    before = sampler.sample(*greedy)
    for _ in range(3):
        trainer.train_step([Example((5, 6), (7, 8, 9), 1.0)], Update(0.02))
    updates = 3
    if ignores_adapter:
        for _ in range(2):
            with pytest.raises(ServiceError, match="ignores the adapter, and samples the base"):
                sampler.sample(*greedy)
    else:
        assert sampler.sample(*greedy) != before


def noisy(rows, size, seed):
    randomness = random.Random(seed)
    return [[value + randomness.gauss(0, size) for value in row] for row in rows]


@pytest.mark.parametrize("noise", [0, 0.02, 0.2])
@pytest.mark.parametrize("learned", [0, 0.02, 0.2, 2])
@pytest.mark.parametrize("tokens", [1, 8, 256])
def test_noise_is_no_disagreement_however_much_was_learned(noise, learned, tokens):
    base = [[-3.0] * tokens]
    for seed in range(0, 100, 2):
        trained = noisy(base, learned, seed)
        assert disagreement(noisy(trained, noise, seed + 1), trained, lambda: base) is None


def test_a_large_gap_is_another_model_unless_quantisation_or_one_token_explains_it():
    trained = [[-3.0] * 100]
    assert "another model" in disagreement(noisy(trained, 0.7, 0), trained)
    assert disagreement(noisy(trained, 0.7, 0), trained, quantised=True) is None
    assert disagreement([[-90.0, *trained[0][1:]]], trained) is None
