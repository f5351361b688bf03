"""The work that every trainer under test is given: its shape, its prompts and its reward."""

import random
import re
import zlib
from dataclasses import dataclass

from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class Workload:
    """The shape of one training step: sample every answer, then update once, in float32.

    Answers are sampled at temperature 1 from the whole vocabulary and never end early. LoRA
    covers all linear layers, with an alpha of twice its rank and no dropout.
    """

    name: str
    model: str
    prompts: int
    prompt_tokens: int
    shared_tokens: int
    """The length of the prefix that the prompts of a step have in common."""
    answers: int
    """The number of answers to each prompt."""
    answer_tokens: int
    lora_rank: int
    kl_weight: float


GATE = Workload(
    name="gate",
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    prompts=4,
    prompt_tokens=425,
    shared_tokens=40,
    answers=8,
    answer_tokens=32,
    lora_rank=16,
    kl_weight=0.04,
)


def prompts(workload: Workload, tokenizer: PreTrainedTokenizerBase, step: int) -> list[str]:
    """Return the plain-text prompts of a step, the same on every call.

    They are random words of one token each. No word is drawn twice, so the prompts part right
    after the shared prefix, and the model has no pattern to follow, so its answers differ.
    """
    own_tokens = workload.prompt_tokens - workload.shared_tokens
    count = workload.shared_tokens + workload.prompts * own_tokens
    words = random.Random(step).sample(_one_token_words(tokenizer), count)
    shared = words[: workload.shared_tokens]
    starts = range(workload.shared_tokens, count, own_tokens)
    return ["".join(shared + words[start : start + own_tokens]) for start in starts]


def reward(text: str) -> float:
    """Return a checksum of the text in [0, 1), so that different answers do not tie."""
    return zlib.crc32(text.encode()) / 2**32


def _one_token_words(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return the lower-case words that encode, with their leading space, to one token."""
    pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    words = [piece for piece in pieces if re.fullmatch(" [a-z]{3,}", piece)]
    encoded = tokenizer(words, add_special_tokens=False)["input_ids"]
    return [word for word, tokens in zip(words, encoded, strict=True) if len(tokens) == 1]
