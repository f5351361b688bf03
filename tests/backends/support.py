"""What the engine's tests share."""

ATTENTION_ONLY = ["llama", "qwen3", "gpt2", "sliding", "partly_sliding"]
HYBRIDS = ["convolutions", "linear_attention"]
SERVED = [*ATTENTION_ONLY, *HYBRIDS]


def flat(logprobs):
    return [value for part in logprobs for value in part]


def count_passes(backend):
    """A list that gains the number of tokens of each forward pass from now on."""
    passes = []
    embeddings = backend.engine.model.get_input_embeddings()
    embeddings.register_forward_hook(lambda _, inputs, __: passes.append(inputs[0].numel()))
    return passes


def prefixes(sequences):
    return {ids[: n + 1] for ids in sequences for n in range(len(ids))}
