"""The arithmetic that a step needs if each of its passes computes each distinct token once."""

import time
from collections.abc import Callable

import torch
from transformers import PreTrainedConfig
from workloads import Workload

from ratoon.backends.torch import products


def operations(workload: Workload, config: PreTrainedConfig) -> dict[str, float]:
    """Floating-point operations by phase, in matrix products alone.

    A weight costs 2 a token forwards, and a frozen one 2 more backwards. A pair of query and key
    costs 4 for each unit of the heads' width forwards, and 8 backwards. The adapter counts only
    in the update, since the other phases could add it to the weights first.
    """
    episodes = workload.prompts * workload.answers
    written = workload.turns * workload.answer_tokens
    read = (workload.turns - 1) * workload.observation_tokens
    positions = [
        *range(workload.shared_tokens),
        *[*range(workload.shared_tokens, workload.prompt_tokens)] * workload.prompts,
        *[*range(workload.prompt_tokens, workload.prompt_tokens + written + read - 1)] * episodes,
    ]
    width, wide, layers = config.hidden_size, config.intermediate_size, config.num_hidden_layers
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    others = [queries, queries, keys, keys, wide, wide, wide]  # each matrix's side besides width

    linear = 2 * layers * len(positions) * width * sum(others)
    attention = 4 * layers * queries * (sum(positions) + len(positions))
    head = 2 * width * config.vocab_size * (workload.prompts + episodes * (written - 1))
    adapter = 6 * layers * len(positions) * workload.lora_rank * sum(width + n for n in others)

    forwards = linear + attention + head
    update = {"update": 2 * forwards + attention + adapter}
    return update if workload.supervised else {"sample": forwards, "reference": forwards} | update


def cpu_rate(size: int = 2048) -> float:
    """Operations a second in a large float32 product, by the quicker of torch's two libraries."""
    matrix = torch.randn(size, size)
    ways: list[Callable[[], object]] = [lambda: matrix @ matrix]
    if torch.backends.mkldnn.is_available():
        laid_out = products.lay_out(matrix)
        ways.append(lambda: products.product(matrix, laid_out))
    return 2 * size**3 / min(_seconds(way) for way in ways for _ in range(10))


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
