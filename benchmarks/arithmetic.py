"""The floating-point operations that a step needs if each pass computes each token only once."""

import time
from collections.abc import Callable
from statistics import median

import torch
from transformers import PreTrainedConfig
from workloads import Workload

from ratoon.backends.torch.layers import onednn_linear


def operations(workload: Workload, config: PreTrainedConfig) -> dict[str, float]:
    """Floating-point operations by phase, counting only matrix products.

    Per token, a weight costs 2 in the forward pass and, if frozen, 2 more in the backward pass. A
    query-key pair costs 4 per head dimension forwards and 8 backwards. The adapter counts only in
    the update, since the other phases could merge it into the weights.
    """
    episodes = workload.prompts * workload.answers
    written = workload.turns * workload.answer_tokens
    read = (workload.turns - 1) * workload.observation_tokens
    positions = [
        *range(workload.shared_tokens),
        *[*range(workload.shared_tokens, workload.prompt_tokens)] * workload.prompts,
        *[*range(workload.prompt_tokens, workload.prompt_tokens + written + read - 1)] * episodes,
    ]
    width, layers = config.hidden_size, config.num_hidden_layers
    queries = config.num_attention_heads * config.head_dim

    linear = 2 * layers * len(positions) * width * sum(_other_sides(config))
    attention = 4 * layers * queries * (sum(positions) + len(positions))
    head = 2 * width * config.vocab_size * (workload.prompts + episodes * (written - 1))
    adapter = 6 * len(positions) * adapter_weights(workload, config)

    forwards = linear + attention + head
    update = {"update": 2 * forwards + attention + adapter}
    return update if workload.supervised else {"sample": forwards, "reference": forwards} | update


def adapter_weights(workload: Workload, config: PreTrainedConfig) -> int:
    sides = sum(config.hidden_size + side for side in _other_sides(config))
    return config.num_hidden_layers * workload.lora_rank * sides


def _other_sides(config: PreTrainedConfig) -> list[int]:
    """Each of a layer's matrices has the model's width on one side, and these on the other."""
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    return [queries, queries, keys, keys, *[config.intermediate_size] * 3]


def cpu_rate(precision: str, size: int = 2048) -> float:
    """Operations a second in a large product, by the quicker of torch's two libraries.

    A shared machine's rate can halve within a minute, so take it next to what is timed.
    """
    matrix = torch.randn(size, size, dtype=getattr(torch, precision))
    ways: list[Callable[[], object]] = [lambda: matrix @ matrix]
    if torch.backends.mkldnn.is_available():
        ways.append(lambda: onednn_linear(matrix, matrix))
    return 2 * size**3 / min(median(_seconds(way) for _ in range(5)) for way in ways)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
