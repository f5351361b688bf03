"""The layers that hybrid models have in place of attention, made to run on a prefix tree.

Each takes over the weights of a stock layer under their own names. It projects all tokens of a
pass at once, and leaves what depends on their order to the pass's `Scan`.

Shapes: R runs of tokens, L the length of the longest, C channels, H heads, K and V head sizes.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from ratoon.backends.torch.states import Recurrence, Scan

CHUNKS = 16, 32, 64
"""The numbers of tokens that the delta rule can take at once. A run is padded to a multiple."""


class Mixer(torch.nn.Module):
    """A layer that mixes its tokens through recurrent states.

    Attributes:
        state_size: How many numbers those hold for one sequence.
    """

    def __init__(self, stock: Any, convolution: Any) -> None:
        super().__init__()
        for name, part in [*stock.named_parameters(recurse=False), *stock.named_children()]:
            setattr(self, name, part)
        self.training = stock.training
        self.layer_idx: int = stock.layer_idx
        channels, _, width = convolution.weight.shape
        self.state_size: int = (width - 1) * channels

    def _convolve(self, scan: Scan, layer: Any, inputs: Tensor) -> Tensor:
        """A causal convolution of each channel by itself, whose state is its last few inputs."""
        taps = layer.weight.squeeze(1).mT.float().contiguous()
        memory = len(taps) - 1

        def advance(states: Tensor, runs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
            seen = torch.cat([states, runs], dim=1)
            outputs = runs * taps[-1]
            for start in range(memory):
                outputs.addcmul_(seen.narrow(1, start, runs.shape[1]), taps[start])
            last = lengths[:, None] + torch.arange(memory, device=lengths.device)
            return outputs, seen.gather(1, last[..., None].expand_as(states))

        recurrence = Recurrence(f"{self.layer_idx}.conv", (memory, inputs.shape[1]), advance)
        outputs = scan(recurrence, inputs.float())
        return (outputs if layer.bias is None else outputs + layer.bias).to(inputs.dtype)


class ShortConvolution(Mixer):
    """LFM2's convolution between two gates."""

    conv: torch.nn.Conv1d
    in_proj: torch.nn.Linear
    out_proj: torch.nn.Linear

    def __init__(self, stock: Any) -> None:
        super().__init__(stock, stock.conv)

    def forward(self, hidden_states: Tensor, *, ratoon_scan: Scan, **_: Any) -> Tensor:
        gate_in, gate_out, values = self.in_proj(hidden_states.squeeze(0)).chunk(3, dim=-1)
        mixed = self._convolve(ratoon_scan, self.conv, gate_in * values)
        output: Tensor = self.out_proj(gate_out * mixed)
        return output[None]


class GatedDeltaNet(Mixer):
    """Qwen3.5's linear attention (Yang, Kautz and Hatamizadeh, 2024).

    Each head's state is a (K, V) matrix that maps keys to values. At each token it decays, and is
    then corrected towards the token's value at the token's key.
    """

    conv1d: torch.nn.Conv1d
    in_proj_qkv: torch.nn.Linear
    in_proj_z: torch.nn.Linear
    in_proj_a: torch.nn.Linear
    in_proj_b: torch.nn.Linear
    out_proj: torch.nn.Linear
    norm: torch.nn.Module
    A_log: Tensor
    dt_bias: Tensor

    def __init__(self, stock: Any) -> None:
        super().__init__(stock, stock.conv1d)
        self._shape = stock.num_v_heads, stock.head_k_dim, stock.head_v_dim
        self._key_heads: int = stock.num_k_heads
        self._activation = ACT2FN[stock.activation]
        self.state_size += math.prod(self._shape)

    def forward(self, hidden_states: Tensor, *, ratoon_scan: Scan, **_: Any) -> Tensor:
        hidden = hidden_states.squeeze(0)
        qkv = self._activation(self._convolve(ratoon_scan, self.conv1d, self.in_proj_qkv(hidden)))
        rate = self.in_proj_b(hidden).sigmoid()
        interval = softplus(self.in_proj_a(hidden).float() + self.dt_bias)
        log_decay = -self.A_log.float().exp() * interval

        def advance(states: Tensor, runs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
            parts = self._split(runs, lengths)
            with torch.autocast(runs.device.type, enabled=False):
                if runs.shape[1] == 1:
                    return _one_token(states, parts)
                return _in_chunks(states, parts, qkv.dtype)

        recurrence = Recurrence(f"{self.layer_idx}.delta", self._shape, advance)
        mixed = ratoon_scan(recurrence, torch.cat([qkv, log_decay, rate], dim=-1)).to(qkv.dtype)
        gated = self.norm(mixed.flatten(0, 1), self.in_proj_z(hidden).view(-1, self._shape[2]))
        output: Tensor = self.out_proj(gated.view(len(hidden), -1))
        return output[None]

    def _split(self, runs: Tensor, lengths: Tensor) -> list[Tensor]:
        """Queries and keys (R, L, H, K), values (R, L, H, V), log decays and rates (R, L, H)."""
        heads, key_size, value_size = self._shape
        keys = self._key_heads * key_size
        *pair, value, gates = runs.split([keys, keys, heads * value_size, 2 * heads], dim=-1)
        pair = [part.unflatten(-1, (-1, key_size)) for part in pair]
        if heads > self._key_heads:
            pair = [part.repeat_interleave(heads // self._key_heads, dim=2) for part in pair]
        # Padding neither decays a state nor corrects it.
        real = torch.arange(runs.shape[1], device=runs.device) < lengths[:, None]
        return [*pair, value.unflatten(-1, (heads, -1)), *(gates * real[..., None]).chunk(2, -1)]


def _in_chunks(
    states: Tensor, parts: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The stock layer's own kernel. It is flash-linear-attention's where that is installed."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    query, key, value, log_decay, rate = parts
    result: tuple[Tensor, Tensor] = torch_chunk_gated_delta_rule(
        *(part.to(dtype) for part in (query, key, value)),
        g=log_decay,
        beta=rate.to(dtype),
        chunk_size=next((size for size in CHUNKS if size >= query.shape[1]), CHUNKS[-1]),
        initial_state=states,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return result


def _one_token(states: Tensor, parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """A step of the delta rule that goes over the states, which bound its speed, only thrice."""
    query, key, value, log_decay, rate = (part.squeeze(1) for part in parts)
    query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    decay = log_decay.exp()[..., None]
    at_query, at_key = (torch.stack([query, key], dim=2) @ states).unbind(2)
    correction = rate[..., None] * (value - decay * at_key)
    output = decay * at_query + (query * key).sum(-1, keepdim=True) * correction
    states = (states * decay[..., None]).addcmul_(key[..., None], correction[:, :, None])
    return output[:, None] * query.shape[-1] ** -0.5, states


_MIXERS: dict[str, type[ShortConvolution | GatedDeltaNet]] = {
    "Lfm2ShortConv": ShortConvolution,
    "Lfm2MoeShortConv": ShortConvolution,
    "Qwen3_5GatedDeltaNet": GatedDeltaNet,
    "Qwen3_5MoeGatedDeltaNet": GatedDeltaNet,
}


def stock_mixers(model: PreTrainedModel) -> dict[str, Any]:
    """The layers that a `Mixer` can stand in for, by name."""
    return {name: m for name, m in model.named_modules() if type(m).__name__ in _MIXERS}


def replace_mixers(model: PreTrainedModel) -> None:
    for name, stock in stock_mixers(model).items():
        model.set_submodule(name, _MIXERS[type(stock).__name__](stock))


def state_tokens(model: PreTrainedModel) -> int:
    """How many tokens' keys and values are as large as a layer's state. 0 if there is none."""
    sizes = [layer.state_size for layer in model.modules() if isinstance(layer, Mixer)]
    if not sizes:
        return 0
    config = model.config.get_text_config()
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return math.ceil(max(sizes) / int(2 * config.num_key_value_heads * head))
