"""The `LiveSampler` protocol on PyTorch: continuous batching over an LRU prefix cache."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ratoon.backends.answers import Answer
from ratoon.backends.memory import needing_memory
from ratoon.backends.torch import fused, loading
from ratoon.backends.torch.drawing import draw
from ratoon.backends.torch.engine import PlainEngine
from ratoon.backends.torch.loading import TorchSettings, adapted
from ratoon.backends.torch.prefix_cache import CachedEngine, PrefixCache, Reads, Trail
from ratoon.backends.torch.sampling import MAX_ANSWERS
from ratoon.backends.torch.sight import on_device
from ratoon.backends.torch.threads import Load, release_team
from ratoon.backends.torch.tree_engine import choose_engine
from ratoon.backends.torch.vocabulary import has_vocabulary, load_tokenizer, rows_of
from ratoon.core.backend import Listener, Request, Sampling, decoder_of
from ratoon.core.errors import ModelError

DRAFT_TOKENS, RECENT_ANSWERS = 4, 16
"""How far ahead a lone answer is guessed, and how many earlier answers the guess draws on."""

_MEMORY_ADVICE = "Lower --cache-tokens, --token-budget or --max-length, or serve a smaller model."


@dataclass(frozen=True, eq=False)
class _Version:
    """A loaded model or adapter. It lives as long as a version name or an answer refers to it."""

    engine: CachedEngine | PlainEngine
    root: int
    """Where its sequences begin in the cache. The plain engine puts none there."""
    vocabulary: int
    decode: Callable[[list[int]], str]
    recent: deque[list[int]] = field(default_factory=lambda: deque(maxlen=RECENT_ANSWERS))

    def next_logits(self, reads: Reads) -> Tensor:
        if isinstance(self.engine, CachedEngine):
            return self.engine.next_logits(reads)
        distinct: dict[tuple[int, ...], int] = {}
        sequences = (tuple(trail.tokens[:length]) for trail, length in reads.items())
        rows = [distinct.setdefault(sequence, len(distinct)) for sequence in sequences]
        return self.engine.next_logits(list(distinct))[rows]


@dataclass(eq=False)
class _Job:
    answer: Answer
    version: _Version
    listener: Listener
    trail: Trail
    """The prompt and the answer so far."""
    uniform: float
    """Decides the next choice. It is kept until that is made, since a pass may be tried again."""


_Reads = dict[_Job, int]
"""How much of each job's sequence to have read after this step. A long prompt takes several."""


class TorchLiveSampler:
    """Forms its batch anew for each step, from the oldest answers that fit the cache together.

    The other answers wait, and recompute any of their tokens that were evicted meanwhile.
    """

    def __init__(self, settings: TorchSettings, max_length: int) -> None:
        """The cache holds ``settings.cache_tokens``, but at least ``max_length``."""
        self._settings, self._load = settings, Load()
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
        release_team()  # since another thread may take the steps

    def load(self, version: str, adapter: Path | None) -> None:
        model, tokenizer = self._base, self._tokenizer
        if adapter:
            with loading.room_to_load(self._settings):
                model = adapted(self._base, adapter, self._settings)
            if has_vocabulary(adapter):
                tokenizer = load_tokenizer(self._settings.model, adapter)
        fused.prepare(model)
        root = self._cache.new_root()
        engine = CachedEngine(model, self._cache) if self._on_tree else PlainEngine(model)
        self._versions[version] = _Version(engine, root, rows_of(model), decoder_of(tokenizer))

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
        trail = Trail(loaded.root, list(prompt))

        def on_token(token: int) -> None:
            trail.tokens.append(token)
            listener.on_token(token)

        answer = Answer(request, sampling, context, loaded.decode, on_token)
        self._jobs[listener] = _Job(answer, loaded, listener, trail, answer.randomness.random())

    def cancel(self, listener: Listener) -> None:
        self._jobs.pop(listener, None)

    @torch.inference_mode()
    def step(self) -> None:
        for job in [job for job in self._jobs.values() if job.answer.request.constraint]:
            self._attempt(job, job.answer.reach_choice)
        with self._load.giving_way():
            for version, reads in self._batch().items():
                self._advance(version, reads)
        if not self._jobs:
            release_team()

    def _batch(self) -> dict[_Version, _Reads]:
        """The next step's work: a token for each answer that fits, plus a budget of prefill."""
        cache = self._cache
        batch: dict[_Version, _Reads] = defaultdict(dict)
        allowance = self._settings.token_budget if self._on_tree else cache.capacity
        # Each answer of a hybrid holds a state. The other half of the states are for prefixes.
        most = min(MAX_ANSWERS, (cache.states.capacity + 1) // 2 or MAX_ANSWERS)
        jobs = list(islice(self._jobs.values(), most))
        for job in jobs[: cache.hold([job.trail for job in jobs])]:
            done = cache.resumable(job.trail)
            length = batch[job.version][job] = min(done + 1 + allowance, len(job.trail.tokens))
            allowance -= length - done - 1
        return batch

    def _advance(self, version: _Version, reads: _Reads) -> None:
        try:
            with needing_memory("as it answered", _MEMORY_ADVICE):
                self._pass(version, reads)
            return
        except Exception as error:
            if len(reads) == 1:
                self._end(next(iter(reads)), error)
                return
        # Retry each job alone, to find which one fails. The failed pass's memory is free by now.
        for job, length in reads.items():
            self._advance(version, {job: length})

    def _pass(self, version: _Version, reads: _Reads) -> None:
        ready = [job for job, length in reads.items() if length == len(job.trail.tokens)]
        if len(self._jobs) == 1 and ready and (guess := self._guess(*ready)):
            self._speculate(ready[0], guess)
            return
        reading = [job for job, length in reads.items() if length < len(job.trail.tokens)]
        logits = version.next_logits({job.trail: reads[job] for job in ready + reading})
        if ready:
            self._draw(ready, logits[: len(ready)])

    def _guess(self, job: _Job) -> list[int]:
        """The tokens that a lone answer may draw next."""
        answer, sequence = job.answer, job.trail.tokens
        is_free = answer.tokens and not answer.request.constraint
        if not (is_free and self._on_tree) or self._cache.states.capacity:
            return []
        guess = _sequel(sequence, [*job.version.recent, sequence])
        return guess[: answer.limit - len(answer.tokens) - 1]

    def _speculate(self, job: _Job, guess: list[int]) -> None:
        """Compute the logits after each token of a guess too, and use them while it holds.

        A pass over one token is nearly all overhead, so a few more cost little. Each token is
        still drawn from its own logits: a right guess only saves the pass that would compute them.
        """
        trail = job.trail
        trails = [trail] + [
            replace(trail, tokens=trail.tokens + guess[:length], slots=trail.slots[:])
            for length in range(1, len(guess) + 1)
        ]
        reads = {ahead: len(ahead.tokens) for ahead in trails[: self._cache.hold(trails)]}
        for ahead, logits in zip(reads, job.version.next_logits(reads).split(1), strict=True):
            if job.listener not in self._jobs or trail.tokens[-1] != ahead.tokens[-1]:
                break
            self._draw([job], logits)

    def _draw(self, jobs: list[_Job], logits: Tensor) -> None:
        """Add a token to each answer, from its row of the logits."""
        answers, uniforms = [job.answer for job in jobs], [job.uniform for job in jobs]
        samplings = [answer.sampling for answer in answers]
        drawn = draw(_restricted(logits, answers), range(len(jobs)), uniforms, samplings)
        for job, token, logprob in zip(jobs, *drawn, strict=True):
            job.uniform = job.answer.randomness.random()
            self._attempt(job, job.answer.extend, token, logprob)

    def _attempt(self, job: _Job, goes_on: Callable[..., bool], *arguments: float) -> None:
        try:
            if goes_on(*arguments):
                return
        except Exception as error:
            self._end(job, error)
        else:
            self._end(job)

    def _end(self, job: _Job, error: Exception | None = None) -> None:
        del self._jobs[job.listener]
        job.version.recent.append(job.answer.tokens)
        job.listener.on_end(error or job.answer.completion())


def _sequel(sequence: list[int], texts: Sequence[list[int]]) -> list[int]:
    """What followed the latest match of the sequence's last two tokens, or else of its last one."""
    for ending in (sequence[-2:], sequence[-1:]):
        for text in reversed(texts):
            for end in range(len(text) - 1, len(ending) - 1, -1):
                if text[end - 1] == ending[-1] and text[end - len(ending) : end] == ending:
                    return text[end : end + DRAFT_TOKENS]
    return []


def _restricted(logits: Tensor, answers: Sequence[Answer]) -> Tensor:
    """The logits without the tokens that each answer's constraint forbids."""
    rows = {row: answer.allowed[-1] for row, answer in enumerate(answers) if answer.allowed}
    if not rows:
        return logits
    forbidden = np.zeros(logits.shape, bool)
    # Rows within a free string share one long list, which is read once.
    first: dict[int, int] = {}
    for row, allowed in rows.items():
        if first.setdefault(id(allowed), row) == row:
            forbidden[row] = True
            forbidden[row, np.asarray(allowed)] = False
        else:
            forbidden[row] = forbidden[first[id(allowed)]]
    return logits.masked_fill(on_device(forbidden, logits.device), -torch.inf)
