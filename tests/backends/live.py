"""What the tests of the live sampler share. Its oracle is the stock model with stock PEFT."""

import random

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from ratoon.backends.torch.drawing import draw
from ratoon.core.backend import Request, Sampling

SYSTEM = tuple(range(10, 50))
SIX = Sampling(6, temperature=0.8)


class Heard:
    """A listener that remembers its request."""

    def __init__(self, request, sampling):
        self.request, self.sampling = request, sampling
        self.tokens, self.outcome = [], None

    def on_token(self, token):
        assert self.outcome is None
        self.tokens.append(token)

    def on_end(self, outcome):
        assert self.outcome is None
        self.outcome = outcome


def begin(sampler, prompt, sampling=SIX, version="base", seed=0, constraint=None):
    heard = Heard(Request(tuple(prompt), seed, constraint), sampling)
    sampler.begin(heard.request, sampling, version, heard)
    return heard


def finish(sampler, *answers):
    for _ in range(1000):
        if all(heard.outcome for heard in answers):
            return
        sampler.step()
    pytest.fail("An answer never ended.")


def count_passes(sampler):
    """A list that gains the tokens of each forward pass, of the base and of later versions."""
    passes = []
    embeddings = sampler._base.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].numel()))
    return passes


def make_adapter(model, folder, seed=0, **options):
    """An adapter whose weights are all far from where they start."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "target_modules": "all-linear", **options})
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(model), config)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return folder


def stock_model(model, adapter=None):
    base = AutoModelForCausalLM.from_pretrained(model)
    return (PeftModel.from_pretrained(base, adapter) if adapter else base).eval()


@torch.no_grad()
def assert_stock(model, heard):
    """The answer is the one that this model draws alone, with no cache, from the request's seed."""
    request, answer = heard.request, heard.outcome
    assert tuple(heard.tokens) == answer.tokens
    logits = model(torch.tensor([request.prompt + answer.tokens[:-1]])).logits[0]
    randomness, tokens, logprobs = random.Random(request.seed), [], []
    for row in logits[len(request.prompt) - 1 :]:
        allowed = list(request.constraint(tuple(tokens)) if request.constraint else range(len(row)))
        uniform = randomness.random() if len(allowed) > 1 else 0.0
        (index,), (logprob,) = draw(row[None, allowed], [0], [uniform], [heard.sampling])
        tokens.append(allowed[index])
        logprobs.append(logprob)
    assert heard.tokens == tokens
    assert answer.logprobs == pytest.approx(logprobs, abs=2e-4)
