"""Free answers on the tree engine, a token at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ratoon.backends.torch.attention import hidden_states
from ratoon.backends.torch.cache import DecodeCache
from ratoon.backends.torch.engine import Branch
from ratoon.backends.torch.prefixes import PrefixStore
from ratoon.backends.torch.tree import Nodes
from ratoon.core.backend import Tokens


class TreeDecoder:
    """Decodes one row for each distinct answer so far, and leaves the answers in the store."""

    def __init__(
        self,
        model: PreTrainedModel,
        store: PrefixStore,
        states: Tensor,
        paths: Sequence[Nodes],
        members: int,
        max_tokens: int,
    ) -> None:
        """``states`` are the prompts' last hidden states, and ``paths`` their slots."""
        self._model = model
        self._store = store
        self._states = states
        self._paths = paths
        self._members = members
        self._max_tokens = max_tokens
        self._cache = DecodeCache(store.layers, paths, members, max_tokens)
        self._answers: dict[int, dict[int, Tokens]] = {prompt: {} for prompt in range(len(paths))}
        """What the cache holds, by prompt and member."""

    def logits(self, branches: Sequence[Branch]) -> Tensor:
        hidden = self._states
        if branches[0].tokens:
            for branch in branches:
                self._answers[branch.prompt] |= dict.fromkeys(branch.members, branch.tokens)
            self._cache.advance()
            hidden = self._step(branches)
        logits: Tensor = self._model.get_output_embeddings()(hidden)
        return logits

    def finish(self) -> None:
        self._keep(set(self._answers))

    def _step(self, branches: Sequence[Branch]) -> Tensor:
        finished = self._answers.keys() - {branch.prompt for branch in branches}
        if 2 * len(finished) >= len(self._answers):  # enough to repay the copy
            self._keep(finished)
            self._cache.release(finished)
        rows = [[(branch.prompt, member) for member in branch.members] for branch in branches]
        self._cache.arrange(rows, width=len(branches[0].tokens))
        tokens = torch.tensor([branch.tokens[-1] for branch in branches])
        return self._forward(tokens.to(self._model.device, non_blocking=True))

    def _forward(self, tokens: Tensor) -> Tensor:
        return hidden_states(self._model, tokens, self._cache.begin(), self._cache)

    def _keep(self, prompts: set[int]) -> None:
        """Move the answers to these prompts to the store, as far as it has room."""
        places = {
            slot: (prompt, member, index)
            for prompt in sorted(prompts)
            for member, tokens in self._answers.pop(prompt).items()
            for index, slot in self._store.append(int(self._paths[prompt][-1]), tokens).items()
        }
        if places:
            slots = torch.tensor(list(places), device=self._model.device)
            for layer, kv in self._cache.answers(list(places.values())):
                self._store.write(slots, layer, kv)
