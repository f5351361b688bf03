"""The main engine, which computes a shared prefix once, and the check that a model can use it."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ratoon.backends.memory import exhausted
from ratoon.backends.torch.attention import IMPLEMENTATION, TreeAttention, hidden_states
from ratoon.backends.torch.decoding import LaneDecoder, Prefill, PrefixStore, TreeDecoder
from ratoon.backends.torch.engine import Choices, Engine, PlainEngine, Reader, model_input
from ratoon.backends.torch.flash import has_ranges
from ratoon.backends.torch.fused import fuse_layers
from ratoon.backends.torch.graphs import GraphedDecoder, Graphs
from ratoon.backends.torch.layers import some_outputs
from ratoon.backends.torch.loading import TorchSettings
from ratoon.backends.torch.loss import Scores
from ratoon.backends.torch.mixers import replace_mixers, state_tokens, stock_mixers
from ratoon.backends.torch.sight import Sight, on_device
from ratoon.backends.torch.states import Scan, State, TreeScan
from ratoon.backends.torch.tree import Nodes, Pack, PrefixTree
from ratoon.core.backend import Continuation, Tokens

logger = logging.getLogger(__name__)

LOGIT_ROWS = 128
"""Full logits are computed for this many tokens at once, or an eighth of the budget if more."""
NARROW = 0.25
"""If at most this share of the vocabulary is allowed, only those logits are computed."""
HIDDEN = -1
"""The key of the final hidden states among a pack's `Outputs`."""

Outputs = dict[int | str, Tensor]
"""A pack's hidden states. A trunk adds its keys and values by layer, and its `State` by name."""
Visitor = Callable[[Pack, Tensor], None]

_LAYER_TYPES = {"full_attention", "sliding_attention"}
_PROBE = [Continuation((5, 9, 7), (11, 6, 8, 10)), Continuation((5, 9, 12), (8, 13, 7))]


class TreeEngine:
    """Runs a model whose attention implementation is the tree's."""

    def __init__(self, model: PreTrainedModel, settings: TorchSettings) -> None:
        self.model = model
        self._head = model.get_output_embeddings()
        self.state_tokens = state_tokens(model)
        self._store = PrefixStore(settings.cache_tokens, self.state_tokens)
        self._graphs = Graphs(model, settings.cache_tokens) if settings.cuda_graphs else None
        self._token_budget = token_budget = settings.token_budget
        self._logit_rows = max(LOGIT_ROWS, token_budget // 8)

    def score(self, continuations: Sequence[Continuation], read: Reader) -> None:
        tree = PrefixTree([model_input(item) for item in continuations])
        predictors = np.concatenate(list(map(_predictors, continuations, tree.paths)))
        allowed = [a for item in continuations for a in item.allowed or [()] * len(item.tokens)]
        free = np.array([not tokens for tokens in allowed])

        def visit(pack: Pack, hidden: Tensor) -> None:
            within = (pack.start <= predictors) & (predictors < pack.stop)
            distinct = np.unique(predictors[within & free])
            for nodes in self._chunks(distinct):
                targets = np.flatnonzero(
                    free & (nodes[0] <= predictors) & (predictors <= nodes[-1])
                )
                rows = np.searchsorted(nodes, predictors[targets])
                logits = self._head(hidden[self._tensor(nodes - pack.start)])
                _backward(read(logits, self._tensor(rows), self._tensor(targets)))
            # Two answers may have other choices at one node, so each has a row of its own.
            for targets in self._chunks(np.flatnonzero(within & ~free)):
                choices = Choices([allowed[target] for target in targets], hidden.device)
                nodes, rows = np.unique(predictors[targets], return_inverse=True)
                logits = self._logits(hidden[self._tensor(nodes - pack.start)], choices.columns)
                logits = choices.restrict(logits[self._tensor(rows)])
                own = torch.arange(len(targets), device=hidden.device)
                _backward(read(logits, own, self._tensor(targets), choices.columns))

        for pack in tree.packs(self._token_budget):
            self._walk(tree, pack, [], self._token_budget, visit)

    def decoder(
        self, prompts: Sequence[Tokens], members: int, max_tokens: int, *, afresh: bool
    ) -> LaneDecoder:
        prefill = self._read(prompts, afresh=afresh)
        if self._graphs and all(map(has_ranges, self._store.layers.values())):
            return GraphedDecoder(self._graphs, self._store, prefill, members, max_tokens)
        return TreeDecoder(self.model, self._store, prefill, members, max_tokens)

    def next_logits(self, sequences: Sequence[Tokens], columns: Tensor) -> Tensor:
        return self._logits(self._read(sequences, afresh=False).hidden, columns)

    def forget(self) -> None:
        self._store.clear()

    def _read(self, sequences: Sequence[Tokens], *, afresh: bool) -> Prefill:
        """Compute what the store lacks of the sequences, or all of them ``afresh``."""
        tree = PrefixTree(sequences)
        slots, new = self._store.place(tree)
        last = [path[-1] for path in tree.paths]
        wanted = np.arange(len(tree)) if afresh else np.union1d(new, last)
        hidden = []
        with self._store.states.reading(tree, slots, wanted) as reading:
            for nodes in tree.passes(reading.nodes, self._token_budget):
                join = partial(self._store.write, self._tensor(slots[nodes]))
                attention = TreeAttention(Sight.of(tree, nodes, slots), join)
                hidden.append(self._forward(tree, nodes, attention, reading.scan(nodes)))
        rows = self._tensor(np.searchsorted(reading.nodes, last))
        states = [reading.states[node] for node in last]
        return Prefill(torch.cat(hidden)[rows], tree, slots, states)

    def _walk(
        self, tree: PrefixTree, pack: Pack, trunks: list[Outputs], room: int, visit: Visitor
    ) -> None:
        """Call ``visit`` on the hidden states of a pack, then on its branches, and backpropagate.

        ``visit`` leaves gradients on the hidden states. Memory holds one pack and the outputs
        of the ``trunks`` above it. Up to ``room`` more trunk tokens keep their autograd
        graphs while their branches run. Other trunks are recomputed afterwards, as in gradient
        checkpointing.
        """
        learning, size = torch.is_grad_enabled(), pack.stop - pack.start
        again = learning and bool(pack.branches) and size > room
        with torch.set_grad_enabled(learning and not again):
            outputs = self._run(tree, pack, trunks)

        # The outputs are detached, so the branches' gradients accumulate on the detached
        # tensors, and a trunk is backpropagated once however many branches it has.
        cuts = {
            key: t.detach().requires_grad_(t.requires_grad or again) for key, t in outputs.items()
        }
        visit(pack, cuts[HIDDEN])
        for branch in pack.branches:
            self._walk(tree, branch, [*trunks, cuts], room if again else room - size, visit)

        if again:
            outputs = self._run(tree, pack, trunks)
        if reached := [k for k in cuts if cuts[k].grad is not None and outputs[k].requires_grad]:
            torch.autograd.backward([outputs[k] for k in reached], [cuts[k].grad for k in reached])

    def _run(self, tree: PrefixTree, pack: Pack, trunks: list[Outputs]) -> Outputs:
        outputs: Outputs = {}

        def join(layer: int, kv: Tensor) -> Tensor:
            if pack.branches:
                outputs[layer] = kv
            return torch.cat([*(trunk[layer] for trunk in trunks), kv]) if trunks else kv

        nodes = np.arange(pack.start, pack.stop)
        places = np.searchsorted(tree.lineage(nodes), np.arange(pack.stop))
        above = trunks[-1] if trunks else {}
        state: State = {name: tensor for name, tensor in above.items() if isinstance(name, str)}
        states = {int(tree.parents[pack.start]): state}
        scan = TreeScan(tree, nodes, states, keep=nodes[-1:] if pack.branches else nodes[:0])
        attention = TreeAttention(Sight.of(tree, nodes, places), join)
        outputs[HIDDEN] = self._forward(tree, nodes, attention, scan)
        outputs.update(states.get(pack.stop - 1, {}).items())
        return outputs

    def _forward(
        self, tree: PrefixTree, nodes: Nodes, attention: TreeAttention, scan: Scan
    ) -> Tensor:
        tokens, positions = self._tensor(tree.tokens[nodes]), self._tensor(tree.positions[nodes])
        return hidden_states(self.model, tokens, positions, attention, scan)

    def _logits(self, hidden: Tensor, columns: Tensor) -> Tensor:
        head = self._head
        if isinstance(head, torch.nn.Linear) and len(columns) <= NARROW * head.out_features:
            return some_outputs(head, hidden, columns)
        logits: Tensor = head(hidden)
        return logits[:, columns]

    def _chunks(self, rows: Nodes) -> list[Nodes]:
        return [rows[at : at + self._logit_rows] for at in range(0, len(rows), self._logit_rows)]

    def _tensor(self, values: Nodes) -> Tensor:
        return on_device(values, self.model.device)


def _predictors(item: Continuation, path: Nodes) -> Nodes:
    """For each token, the node whose hidden state predicts it, or -1 if it is forced."""
    places = np.array(item.choice_places, np.int64)
    nodes = np.full(len(item.tokens), -1)
    nodes[places] = path[len(item.prompt) - 1 + places]
    return nodes


def _backward(loss: Tensor | None) -> None:
    if loss is not None:
        loss.backward()


def choose_engine(model: PreTrainedModel, settings: TorchSettings) -> Engine:
    """The tree engine if it computes what the stock model does, else the plain one."""
    if not settings.prefix_tree:
        return PlainEngine(model)
    stock, layers = model.config._attn_implementation, list(model.named_modules())[1:]
    obstacle = _declared_obstacle(model)
    if obstacle is None:
        expected = _probe(PlainEngine(model), model)
        model.set_attn_implementation(IMPLEMENTATION)
        tolerance = 1e-2 if model.dtype == torch.float32 else 1.0
        try:
            replace_mixers(model)
            if model.dtype == getattr(torch, settings.precision):  # so nothing is cast as it runs
                fuse_layers(model)
            engine = TreeEngine(model, settings)
            if torch.allclose(_probe(engine, model), expected, rtol=0, atol=tolerance):
                return engine
            obstacle = "it gives other results there"
        except (AttributeError, ImportError, KeyError, RuntimeError, TypeError) as error:
            if exhausted(error):
                raise
            obstacle = f"its layers do not fit: {error}"
        model.set_attn_implementation(stock)
        for name, layer in layers:
            model.set_submodule(name, layer)
    logger.warning(
        "%s cannot use the prefix tree (%s), so it runs on the slower plain path.",
        type(model).__name__,
        obstacle,
    )
    return PlainEngine(model)


def _declared_obstacle(model: PreTrainedModel) -> str | None:
    """Why the model's config rules out the tree, if it does. A short probe could miss these."""
    config = model.config.get_text_config()
    mixing = {mixer.layer_idx for mixer in stock_mixers(model).values()}
    layers = enumerate(getattr(config, "layer_types", None) or ())
    kinds = {kind for layer, kind in layers if layer not in mixing}
    if other := kinds - _LAYER_TYPES:
        return f"it has {', '.join(sorted(other))} layers"
    if mixing and not kinds:
        return "it has no attention layer"
    if not (mixing or model.is_backend_compatible()):  # the known hybrids are, without saying so
        return "its attention cannot be replaced"
    if any(getattr(config, f"{part}_logit_softcapping", None) for part in ("attn", "final")):
        return "it caps its logits"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
        return "its positions are scaled by the length of each sequence"
    return None


@torch.no_grad()
def _probe(engine: Engine, model: PreTrainedModel) -> torch.Tensor:
    scores = Scores(_PROBE, 1.0, model.device)
    engine.score(_PROBE, scores)
    return torch.tensor([value for part in scores.logprobs() for value in part])
