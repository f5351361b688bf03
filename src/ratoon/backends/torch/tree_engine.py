"""The main path: each distinct token of a batch is computed once."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ratoon.backends.torch.attention import BLOCK, KeysValues, TreeAttention, hidden_states
from ratoon.backends.torch.cache import DecodeCache
from ratoon.backends.torch.engine import Branch, Reader
from ratoon.backends.torch.tree import Pack, PrefixTree
from ratoon.core.backend import Continuation, Tokens

LOGIT_ROWS = 128
"""Rows of vocabulary-wide logits that exist at once, or an eighth of a larger budget."""

Visitor = Callable[[Pack, Tensor, KeysValues], None]


class TreeEngine:
    """Runs a model whose attention implementation is the tree's."""

    def __init__(self, model: PreTrainedModel, token_budget: int) -> None:
        self.model = model
        self.head = model.get_output_embeddings()
        self._token_budget = token_budget
        self._logit_rows = max(LOGIT_ROWS, token_budget // 8)

    def score(self, continuations: Sequence[Continuation], read: Reader) -> None:
        tree = PrefixTree([item.prompt + item.tokens[:-1] for item in continuations])
        predictors = np.concatenate(
            [
                path[len(item.prompt) - 1 :]
                for item, path in zip(continuations, tree.paths, strict=True)
            ]
        )
        distinct = np.unique(predictors)

        def visit(pack: Pack, hidden: Tensor, _: KeysValues) -> None:
            first, last = np.searchsorted(distinct, [pack.start, pack.stop])
            for start in range(first, last, self._logit_rows):
                nodes = distinct[start : min(start + self._logit_rows, last)]
                targets = np.flatnonzero((nodes[0] <= predictors) & (predictors <= nodes[-1]))
                rows = np.searchsorted(nodes, predictors[targets])
                logits = self.head(hidden[self.tensor(nodes - pack.start)])
                if (loss := read(logits, self.tensor(rows), self.tensor(targets))) is not None:
                    loss.backward()

        self.walk(tree, visit)

    def decoder(self, prompts: Sequence[Tokens], members: int, max_tokens: int) -> "TreeDecoder":
        return TreeDecoder(self, prompts, members, max_tokens)

    def walk(self, tree: PrefixTree, visit: Visitor) -> None:
        """Show ``visit`` each pack's hidden states, keys and values, in the order of the nodes.

        Gradients that ``visit`` leaves on the hidden states flow back through the model. Only one
        pack and the trunks above it are in memory at a time.
        """
        for pack in tree.packs(self._token_budget):
            self._run(tree, pack, {}, visit)

    def _run(self, tree: PrefixTree, pack: Pack, context: KeysValues, visit: Visitor) -> None:
        nodes = slice(pack.start, pack.stop)
        attention = TreeAttention(tree, pack, context, BLOCK[self.model.device.type])
        tokens, positions = self.tensor(tree.tokens[nodes]), self.tensor(tree.positions[nodes])
        hidden = hidden_states(self.model, tokens, positions, attention)

        # The graph is cut at this pack's outputs. What uses them adds up its gradients at the
        # cuts, so that a trunk is run backwards once, however many branches it has.
        hidden_cut = _cut(hidden)
        kv_cuts = {layer: _cut(kv) for layer, kv in attention.seen.items()}
        visit(pack, hidden_cut, kv_cuts)
        for branch in pack.branches:
            self._run(tree, branch, kv_cuts, visit)

        pairs = zip(
            [hidden, *attention.seen.values()], [hidden_cut, *kv_cuts.values()], strict=True
        )
        if reached := [(output, cut.grad) for output, cut in pairs if cut.grad is not None]:
            torch.autograd.backward([output for output, _ in reached], [g for _, g in reached])

    def tensor(self, values: np.ndarray | list[int]) -> Tensor:
        """These integers on the model's device."""
        return torch.as_tensor(values).to(self.model.device, non_blocking=True)


class TreeDecoder:
    """Reads the prompts as one tree, then decodes one row for each distinct answer so far."""

    def __init__(
        self, engine: TreeEngine, prompts: Sequence[Tokens], members: int, max_tokens: int
    ) -> None:
        tree = PrefixTree(prompts)
        states: list[Tensor] = []
        nodes: dict[int, Tensor] = {}

        def visit(pack: Pack, hidden: Tensor, seen: KeysValues) -> None:
            states.append(hidden)
            for layer, kv in seen.items():
                if layer not in nodes:
                    nodes[layer] = kv.new_empty(2, kv.shape[1], len(tree), kv.shape[3])
                nodes[layer][:, :, pack.start : pack.stop] = kv[:, :, -len(hidden) :]

        engine.walk(tree, visit)
        self._engine = engine
        self._prompt_states = torch.cat(states)[[int(path[-1]) for path in tree.paths]]
        self._cache = DecodeCache(nodes, tree.paths, members, max_tokens)

    def logits(self, branches: Sequence[Branch]) -> Tensor:
        hidden = self._prompt_states
        if branches[0].tokens:
            positions = self._cache.prepare([[(b.prompt, m) for m in b.members] for b in branches])
            tokens = self._engine.tensor([branch.tokens[-1] for branch in branches])
            hidden = hidden_states(self._engine.model, tokens, positions, self._cache)
        logits: Tensor = self._engine.head(hidden)
        return logits


def _cut(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
