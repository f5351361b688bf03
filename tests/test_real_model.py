"""Short runs on SmolLM2-135M-Instruct."""

import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

import ratoon
from ratoon.backends.torch.backend import TorchBackend
from ratoon.backends.torch.loading import TorchSettings
from ratoon.integrations.elizaos.should_respond import ShouldRespondTask
from ratoon.tokens import Renderer
from tests.models import SMOLLM

pytestmark = pytest.mark.real_model

EXAMPLES = Path(__file__).parents[1] / "examples"
SETTINGS = {"model": SMOLLM, "backend": "cpu", "precision": "float32", "validate_every": 0}


@pytest.fixture(scope="module")
def should_respond(tmp_path_factory):
    return ratoon.train(
        task="should-respond",
        format_only=True,
        sft_steps=24,
        grpo_steps=1,
        batch_size=4,
        eval_size=12,
        output=tmp_path_factory.mktemp("should-respond"),
        **SETTINGS,
    )


def test_supervised_training_teaches_the_format(should_respond):
    assert should_respond.evidence.first.valid_format < 0.2
    assert should_respond.evidence.last.valid_format > 0.9


def test_grpo_starts_on_policy_and_at_its_reference(should_respond):
    line = json.loads((should_respond.output / "metrics.jsonl").read_text().splitlines()[-1])

    assert line["stage"] == "grpo"
    assert line["logprob_gap"] < 1e-4
    assert line["kl"] < 1e-6
    assert line["clipped_share"] == 0


def test_stock_peft_loads_the_adapter_and_gives_our_log_probabilities(should_respond):
    adapter = should_respond.adapter
    chats = [problem.demonstration for problem in ShouldRespondTask().problems("test")[:4]]
    turns = [Renderer.load(SMOLLM).turns(chat)[0] for chat in chats]
    ours = TorchBackend(TorchSettings(model=SMOLLM, adapter=adapter)).logprobs(turns)

    stock = AutoPeftModelForCausalLM.from_pretrained(adapter, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(adapter)
    for chat, logprobs in zip(chats, ours, strict=True):
        ids = tokenizer.apply_chat_template(list(chat.messages), return_tensors="pt")["input_ids"]
        ids = ids[:, :-1]  # the line break after the end token
        every = stock(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        assert logprobs == pytest.approx(every[-len(logprobs) :, 0].tolist(), abs=2e-4)


def test_grpo_raises_the_examples_reward(tmp_path):
    result = ratoon.train(
        task="chat",
        data=EXAMPLES / "capitals.csv",
        reward=[f"{EXAMPLES / 'rewards.py'}:correct", f"{EXAMPLES / 'rewards.py'}:brief:0.5"],
        max_tokens=24,
        steps=10,
        lr=5e-4,
        reward_range=(0, 1.5),
        output=tmp_path,
        **SETTINGS,
    )

    assert result.evidence.overall.verdict == "better"
