"""The work that every trainer under test is given: its shape, its prompts and its reward."""

import random
import re
import zlib
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Workload:
    """The shape of one training step: sample every answer, then update once.

    Answers are sampled at temperature 1 from the whole vocabulary and never end early. LoRA
    covers all linear layers, with an alpha of twice its rank and no dropout.
    """

    prompts: int
    prompt_tokens: int
    shared_tokens: int
    """The length of the prefix that the prompts of a step have in common."""
    answers: int
    """The number of answers to each prompt."""
    answer_tokens: int
    turns: int = 1
    observation_tokens: int = 0
    """What an episode reads before each turn but its first. No other episode reads the same."""
    supervised: bool = False
    """The answers are given, not sampled, and there is no reference."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    lora_rank: int = 16
    kl_weight: float = 0.04
    precision: str = "float32"

    @property
    def warm_up(self) -> Self:
        """A step of the same kind that costs next to nothing."""
        return replace(self, prompts=1, prompt_tokens=16, shared_tokens=0, answer_tokens=4, turns=1)


WORKLOADS = {
    "gate": Workload(4, 425, 40, answers=8, answer_tokens=32),
    "agent": Workload(4, 700, 600, answers=8, answer_tokens=32),
    "long answer": Workload(2, 64, 0, answers=8, answer_tokens=128),
    "episode": Workload(1, 460, 400, answers=8, answer_tokens=24, turns=6, observation_tokens=60),
    "supervised": Workload(16, 668, 600, answers=1, answer_tokens=32, supervised=True),
    "short rows": Workload(32, 20, 0, answers=1, answer_tokens=5, supervised=True),
}


def prompts(workload: Workload, tokenizer: PreTrainedTokenizerBase, step: int) -> list[str]:
    """Return the plain-text prompts of a step, the same on every call.

    They are random words, so the model has no pattern to follow and its answers differ. Each
    prompt's own part begins with another word, so they part right after the shared prefix.
    """
    shared = words(tokenizer, workload.shared_tokens, f"shared {step}")
    rest = workload.prompt_tokens - workload.shared_tokens - 1
    firsts = random.Random(step).sample(_one_token_words(tokenizer), workload.prompts)
    return [shared + first + words(tokenizer, rest, first) for first in firsts]


def words(tokenizer: PreTrainedTokenizerBase, count: int, seed: str) -> str:
    """Return random words of one token each, none of them twice."""
    return "".join(random.Random(seed).sample(_one_token_words(tokenizer), count))


def reward(text: str) -> float:
    """Return a checksum of the text in [0, 1), so that different answers do not tie."""
    return zlib.crc32(text.encode()) / 2**32


@cache
def _one_token_words(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return the lower-case words that encode, with their leading space, to one token."""
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    words = [piece for piece in pieces if re.fullmatch(" [a-z]{3,}", piece)]
    encoded = tokenizer(words, add_special_tokens=False)["input_ids"]
    return [word for word, tokens in zip(words, encoded, strict=True) if len(tokens) == 1]
