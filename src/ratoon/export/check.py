"""Whether exported weights still predict what the trained ones do."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ratoon.core.backend import Tokens
from ratoon.core.chats import Message

SHARE_OF_EFFECT = 0.1
"""The error that is allowed, as a share of all that training changed."""
FLOAT32_NOISE = 1e-4
"""What two orders of the same float32 sums may differ by."""
WHOLE_MODEL_LIMIT = 0.05
"""The error that is allowed where the untrained model is unknown."""

PROBE: tuple[Message, ...] = (
    {"role": "user", "content": "Ada, the market closes at 17:30. Should we buy, sell or wait?"},
    {"role": "assistant", "content": '{"action": "wait", "reason": "The price fell by 4%."}'},
    {"role": "user", "content": "Thanks! What is the capital of France, and what is 12 + 7?"},
    {"role": "assistant", "content": "The capital of France is Paris, and 12 + 7 is 19."},
    {"role": "user", "content": "Please stop now."},
)


@dataclass(frozen=True)
class Agreement:
    """Distances from the trained model's predictions, in nats."""

    error: float
    """That of the export, as it was read back."""
    effect: float | None
    """That of the untrained model, where it is known. An erased update has this as its error."""

    @property
    def limit(self) -> float:
        if self.effect is None:
            return WHOLE_MODEL_LIMIT
        return max(SHARE_OF_EFFECT * self.effect, FLOAT32_NOISE)

    @property
    def holds(self) -> bool:
        return self.error <= self.limit

    @property
    def in_words(self) -> str:
        found = f"differs from the trained model by {self.error:.2g} nats"
        if self.effect is None:
            return f"{found}, where {self.limit:.2g} is allowed"
        return f"{found}, and the untrained model does by {self.effect:.2g}"


def predict(model: torch.nn.Module, tokens: Tokens) -> Tensor:
    """The log-probabilities of the whole vocabulary after each token."""
    with torch.no_grad():
        logits: Tensor = model(input_ids=torch.tensor([tokens]), use_cache=False).logits
    return logits[0].log_softmax(-1)


def distance(expected: Tensor, found: Tensor) -> float:
    """The root mean square difference in log-probability, over the tokens that are expected."""
    return (expected.exp() * (expected - found).square()).sum(-1).mean().sqrt().item()
