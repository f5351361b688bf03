"""The `LiveSampler` protocol on PyTorch: continuous batching over an LRU prefix cache."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from ratoon.backends.answers import Answer
from ratoon.backends.memory import needing_memory
from ratoon.backends.torch import loading
from ratoon.backends.torch.attention import TreeAttention, hidden_states
from ratoon.backends.torch.engine import PlainEngine
from ratoon.backends.torch.loading import TorchSettings, adapted
from ratoon.backends.torch.sampling import MAX_ANSWERS, draw
from ratoon.backends.torch.sight import Sight
from ratoon.backends.torch.states import StateCache
from ratoon.backends.torch.tree import Nodes, PrefixTree
from ratoon.backends.torch.tree_engine import choose_engine
from ratoon.backends.torch.vocabulary import has_vocabulary, load_tokenizer, rows_of
from ratoon.core.backend import Listener, Request, Sampling, Tokens
from ratoon.core.errors import ModelError, RunError

_ABSENT = -1

DRAFT_TOKENS, RECENT_ANSWERS = 4, 16
"""How far ahead a lone answer is guessed, and how many earlier answers the guess draws on."""

_MEMORY_ADVICE = "Lower --cache-tokens, --token-budget or --max-length, or serve a smaller model."


class PrefixCache:
    """A KV cache of fixed size, with a slot for the last token of each prefix and version.

    The least recently used slot is evicted. A token always counts as more recently used than the
    tokens after it, so a sequence is evicted from its end.

    Attributes:
        states: A hybrid model's recurrent states after some of the slots.
    """

    def __init__(self, capacity: int, state_tokens: int = 0) -> None:
        self.capacity = capacity
        self.states = StateCache(capacity, state_tokens)
        self._layers: dict[int, Tensor] = {}
        """For each layer, the keys and values of the slots, as (capacity, 2, H, D)."""
        self._slots: dict[tuple[int, int], int] = {}
        """Maps (the previous token's slot or the root, token) to a slot."""
        self._keys: dict[int, tuple[int, int]] = {}
        """The inverse of ``_slots``."""
        self._used = np.arange(-capacity, 0)
        """When each slot was last used. Empty ones come first, from the lowest."""
        self._clock = 0
        self._roots = count(_ABSENT - 1, -1)

    def new_root(self) -> int:
        """A new root id. Sequences under different roots share no slots."""
        return next(self._roots)

    def find(self, root: int, sequence: Tokens) -> list[int]:
        """The slots of the longest cached prefix of the sequence."""
        found, slot = [], root
        for token in sequence:
            if (slot := self._slots.get((slot, token), _ABSENT)) == _ABSENT:
                break
            found.append(slot)
        return found

    def resumable(self, found: list[int]) -> int:
        """How many tokens of a cached prefix need not be computed again to go on from it."""
        if not self.states.capacity:
            return len(found)
        return next((n for n in range(len(found), 0, -1) if found[n - 1] in self.states), 0)

    def touch(self, slots: Sequence[int] | Nodes) -> None:
        """Mark slots as just used. Each must be listed after all its ancestors."""
        self._clock += len(slots)
        self._used[slots] = self._clock - np.arange(len(slots))

    @contextmanager
    def place(self, root: int, tree: PrefixTree) -> Iterator[tuple[Nodes, Nodes]]:
        """The slot of each node of a tree that fits, and the nodes that must now be written.

        If the ``with`` block raises, the new slots are freed again.
        """
        slots = np.array(list(self._walk(root, tree, iter(()))))
        new = np.flatnonzero(slots == _ABSENT)
        self.touch(slots[slots != _ABSENT])
        oldest = np.sort(np.argpartition(self._used, len(new) - 1)[: len(new)])
        self._empty(oldest)
        slots = np.array(list(self._walk(root, tree, iter(oldest.tolist()))))
        self.touch(slots)
        try:
            yield slots, new
        except BaseException:
            self._empty(oldest)
            raise

    def write(self, slots: Tensor, layer: int, kv: Tensor) -> Tensor:
        """Fill these slots of a layer with (slots, 2, H, D), and return all of the layer."""
        if layer not in self._layers:
            self._layers[layer] = kv.new_empty(self.capacity, *kv.shape[1:])
        return self._layers[layer].index_copy_(0, slots, kv)

    def _walk(self, root: int, tree: PrefixTree, spare: Iterator[int]) -> Iterator[int]:
        """The slot of each node. Those that have none take the ``spare`` ones, while they last."""
        path = [root]
        for token, position in zip(tree.tokens.tolist(), tree.positions.tolist(), strict=True):
            key = path[position], token
            slot = self._slots.get(key, _ABSENT)
            if slot == _ABSENT and (slot := next(spare, _ABSENT)) != _ABSENT:
                self._slots[key], self._keys[slot] = slot, key
            path[position + 1 :] = [slot]
            yield slot

    def _empty(self, slots: Nodes) -> None:
        self._used[slots] = slots - self.capacity
        for slot in slots.tolist():
            self.states.discard(slot)
            if key := self._keys.pop(slot, None):
                del self._slots[key]


@dataclass(frozen=True)
class CachedEngine:
    """Runs a model whose attention implementation is the tree's, on its own part of a cache."""

    model: PreTrainedModel
    cache: PrefixCache
    root: int

    def next_logits(self, sequences: Sequence[Tokens]) -> Tensor:
        """The logits after each of these sequences, which fit the cache together."""
        tree = PrefixTree(sequences)
        last = [path[-1] for path in tree.paths]
        with (
            self.cache.place(self.root, tree) as (slots, new),
            self.cache.states.reading(tree, slots, np.union1d(new, last)) as reading,
        ):
            nodes = reading.nodes
            own, unwritten = self._tensor(slots[new]), self._tensor(np.searchsorted(nodes, new))

            def join(layer: int, kv: Tensor) -> Tensor:
                return self.cache.write(own, layer, kv.index_select(0, unwritten))

            attention = TreeAttention(Sight.of(tree, nodes, slots), join)
            tokens, positions = map(self._tensor, (tree.tokens[nodes], tree.positions[nodes]))
            hidden = hidden_states(self.model, tokens, positions, attention, reading.scan(nodes))
            # A NaN passes through the mask into other sequences, so none of them may be cached.
            if not hidden.isfinite().all():
                raise RunError("The model's outputs are not numbers. Try --precision float32.")
        rows = self._tensor(np.searchsorted(nodes, last))
        logits: Tensor = self.model.get_output_embeddings()(hidden[rows])
        return logits

    def _tensor(self, values: Nodes) -> Tensor:
        return torch.as_tensor(values).to(self.model.device, non_blocking=True)


@dataclass(frozen=True, eq=False)
class _Version:
    """A loaded model or adapter. It lives as long as a version name or an answer refers to it."""

    engine: CachedEngine | PlainEngine
    root: int
    """Where its sequences begin in the cache. The plain engine puts none there."""
    vocabulary: int
    decode: Callable[[list[int]], str]
    recent: deque[Tokens] = field(default_factory=lambda: deque(maxlen=RECENT_ANSWERS))


@dataclass(frozen=True, eq=False)
class _Job:
    answer: Answer
    version: _Version
    listener: Listener

    @property
    def sequence(self) -> Tokens:
        return (*self.answer.request.prompt, *self.answer.tokens)


_Reads = dict[_Job, Tokens]
"""The prefix of each job's sequence to compute in this step. A long prompt takes several steps."""


class TorchLiveSampler:
    """Forms its batch anew for each step, from the oldest answers that fit the cache together.

    The other answers wait, and recompute any of their tokens that were evicted meanwhile.
    """

    def __init__(self, settings: TorchSettings, max_length: int) -> None:
        """The cache holds ``settings.cache_tokens``, but at least ``max_length``."""
        self._settings = settings
        with loading.room_to_load(settings):
            self._base = base = loading.load_model(settings).requires_grad_(False)
            base.to(torch.device(settings.device))
            engine = choose_engine(base, settings)
        self._on_tree = not isinstance(engine, PlainEngine)
        self.context_length = min(max_length, loading.context_length(base.config))
        tokens = max(settings.cache_tokens, self.context_length)
        self._cache = PrefixCache(tokens, engine.state_tokens)
        self._tokenizer = load_tokenizer(settings.model, None)
        self._versions: dict[str, _Version] = {}
        self._jobs: dict[Listener, _Job] = {}
        """Oldest first."""

    def load(self, version: str, adapter: Path | None) -> None:
        model, tokenizer = self._base, self._tokenizer
        if adapter:
            with loading.room_to_load(self._settings):
                model = adapted(self._base, adapter, self._settings)
            if has_vocabulary(adapter):
                tokenizer = load_tokenizer(self._settings.model, adapter)
        root = self._cache.new_root()
        engine = CachedEngine(model, self._cache, root) if self._on_tree else PlainEngine(model)
        self._versions[version] = _Version(engine, root, rows_of(model), tokenizer.decode)

    def unload(self, version: str) -> None:
        self._versions.pop(version, None)

    def begin(self, request: Request, sampling: Sampling, version: str, listener: Listener) -> None:
        prompt, context = request.prompt, self.context_length
        if not (loaded := self._versions.get(version)):
            raise ModelError(f"The version {version!r} is not loaded.")
        if not 0 < len(prompt) < context:
            raise ModelError(f"A prompt must have 1 to {context - 1} tokens, not {len(prompt)}.")
        if min(prompt) < 0 or max(prompt) >= loaded.vocabulary:
            raise ModelError("The prompt has a token that the model does not know.")
        answer = Answer(request, sampling, context, loaded.decode, listener.on_token)
        self._jobs[listener] = _Job(answer, loaded, listener)

    def cancel(self, listener: Listener) -> None:
        self._jobs.pop(listener, None)

    @torch.inference_mode()
    def step(self) -> None:
        for job in list(self._jobs.values()):
            self._attempt(job, job.answer.reach_choice)
        for version, reads in self._batch().items():
            self._advance(version, reads)

    def _batch(self) -> dict[_Version, _Reads]:
        """The next step's work: a token for each answer that fits, plus a budget of prefill."""
        cache = self._cache
        batch: dict[_Version, _Reads] = defaultdict(dict)
        allowance = self._settings.token_budget if self._on_tree else cache.capacity
        held: set[int] = set()
        to_come = 0
        # Each answer of a hybrid holds a state. The other half of the states are for prefixes.
        most = min(MAX_ANSWERS, (cache.states.capacity + 1) // 2 or MAX_ANSWERS)
        for job in islice(self._jobs.values(), most):
            sequence = job.sequence
            found = cache.find(job.version.root, sequence)
            held.update(found)
            to_come += len(sequence) - len(found)
            if len(held) + to_come > cache.capacity:
                break
            cache.touch(found)  # so that another version's pass does not take these slots
            done = cache.resumable(found[: len(sequence) - 1])
            read = batch[job.version][job] = sequence[: done + 1 + allowance]
            allowance -= len(read) - done - 1
        return batch

    def _advance(self, version: _Version, reads: _Reads) -> None:
        drafts = self._drafts(reads)
        rows = {read: row for row, read in enumerate(dict.fromkeys([*reads.values(), *drafts]))}
        try:
            with needing_memory("as it answered", _MEMORY_ADVICE):
                logits = version.engine.next_logits(list(rows))
        except Exception as error:
            if len(reads) == 1:
                self._end(next(iter(reads)), error)
                return
        else:
            for job, read in reads.items():
                for ahead in (read, *drafts):
                    if job.listener in self._jobs and job.sequence == ahead:
                        self._attempt(job, partial(_draw_next, job.answer, logits[rows[ahead]]))
            return
        # Retry each job alone, to find which one fails. The failed pass's memory is free by now.
        for job, read in reads.items():
            self._advance(version, {job: read})

    def _drafts(self, reads: _Reads) -> list[Tokens]:
        """Guesses at a lone answer's next sequences, for speculative decoding.

        A pass over one token is nearly all overhead, so a few more cost little. Each token is
        still drawn from its own logits: a right guess only saves the pass that would compute them.
        """
        job, read = next(iter(reads.items()))
        answer, is_alone = job.answer, len(self._jobs) == 1
        is_free = answer.tokens and not answer.request.constraint and read == job.sequence
        if not (is_alone and is_free and self._on_tree) or self._cache.states.capacity:
            return []
        guess = _sequel(read, [*job.version.recent, read])[: answer.limit - len(answer.tokens) - 1]
        return [read + guess[:length] for length in range(1, len(guess) + 1)]

    def _attempt(self, job: _Job, goes_on: Callable[[], bool]) -> None:
        try:
            if goes_on():
                return
        except Exception as error:
            self._end(job, error)
        else:
            self._end(job)

    def _end(self, job: _Job, error: Exception | None = None) -> None:
        del self._jobs[job.listener]
        job.version.recent.append(tuple(job.answer.tokens))
        job.listener.on_end(error or job.answer.completion())


def _sequel(sequence: Tokens, texts: Sequence[Tokens]) -> Tokens:
    """What followed the latest match of the sequence's last two tokens, or else of its last one."""
    for ending in (sequence[-2:], sequence[-1:]):
        for text in reversed(texts):
            for end in range(len(text) - 1, len(ending) - 1, -1):
                if text[end - 1] == ending[-1] and text[end - len(ending) : end] == ending:
                    return text[end : end + DRAFT_TOKENS]
    return ()


def _draw_next(answer: Answer, logits: Tensor) -> bool:
    """Add a token, and say whether the answer goes on."""
    allowed = answer.allowed[-1] if answer.allowed else None
    if allowed:
        logits = logits[torch.from_numpy(np.array(allowed)).to(logits.device)]
    (index,), (logprob,) = draw(logits[None], [0], [answer.randomness.random()], answer.sampling)
    return answer.extend(allowed[index] if allowed else index, logprob)
