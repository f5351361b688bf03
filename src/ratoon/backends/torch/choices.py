"""Where a constraint leaves the model a choice, and among which tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ratoon.core.backend import Allowed, Continuation, Tokens

FORBIDDEN = -1e20
"""The logit of a token that is not allowed. It is finite, so that an entropy is not 0 * inf."""


class Choices:
    """The tokens that each of some rows of logits may take.

    Attributes:
        columns: Those that any row may take, in ascending order. No others need a logit.
    """

    def __init__(self, rows: Sequence[Allowed], device: torch.device) -> None:
        # Rows within a free string share one long list, which is read once.
        distinct = {id(allowed): np.asarray(allowed) for allowed in rows}
        used = np.zeros(max(tokens[-1] for tokens in distinct.values()) + 1, bool)
        for tokens in distinct.values():
            used[tokens] = True
        columns = np.flatnonzero(used)
        masks = {key: np.isin(columns, tokens) for key, tokens in distinct.items()}
        self.columns = torch.from_numpy(columns).to(device)
        self._open = torch.from_numpy(np.stack([masks[id(allowed)] for allowed in rows])).to(device)

    def restrict(self, logits: Tensor) -> Tensor:
        """Rule out, among each row's logits of the `columns`, those that it may not take."""
        return logits.float().where(self._open, FORBIDDEN)


def model_input(item: Continuation) -> Tokens:
    """What the model must read: all before the last choice, or nothing if there is none."""
    places = item.choice_places
    return item.prompt + item.tokens[: places[-1]] if places else ()
