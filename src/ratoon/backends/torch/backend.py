"""The `Backend` protocol on PyTorch."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch

from ratoon.backends.memory import exhausted, needing_memory
from ratoon.backends.torch import fused, loading
from ratoon.backends.torch.hardware import release_memory
from ratoon.backends.torch.learner import Learner
from ratoon.backends.torch.loading import TorchSettings
from ratoon.backends.torch.loss import Loss, Scores
from ratoon.backends.torch.sampling import Generation
from ratoon.backends.torch.threads import Load
from ratoon.backends.torch.tree_engine import TreeEngine, choose_engine
from ratoon.backends.torch.vocabulary import load_tokenizer
from ratoon.core.backend import (
    CURRENT,
    Completion,
    Continuation,
    Example,
    Logprobs,
    Request,
    Sampling,
    StepResult,
    Update,
)
from ratoon.core.errors import RunError

logger = logging.getLogger(__name__)

LEAST_BUDGET = 32

Result = TypeVar("Result")


class TorchBackend(Learner):
    """One model that both samples and learns, so that its sampler is never stale.

    Attributes:
        engine: The tree engine, or the plain one where the model or the settings rule it out.
    """

    def __init__(self, settings: TorchSettings) -> None:
        self._load = Load()
        self._set_up(settings)

    def _set_up(self, settings: TorchSettings) -> None:
        with loading.room_to_load(settings):
            super().__init__(loading.load_model(settings), settings)
            self.engine = choose_engine(self._model, settings)
        self._autocast = settings.tuning == "full" and settings.precision == "bfloat16"
        self._rounded = {n: p.dtype for n, p in self.parameters.items() if p.dtype != torch.float32}
        """Biases or whole layers that an adapter trains. Updates would round away in their own
        precision, so they are kept in float32 and cast as the model runs."""
        for name in self._rounded:
            self.parameters[name].data = self.parameters[name].data.float()
        self._cached_version: str | None = None
        """The version of the weights that filled the engine's KV cache, if that is valid."""

    @needing_memory()
    def sample(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        *,
        version: str = CURRENT,
        on_token: Callable[[int, int], None] | None = None,
    ) -> list[Completion]:
        streamed = False

        def stream(answer: int, token: int) -> None:
            nonlocal streamed
            if on_token:
                streamed = True
                on_token(answer, token)

        def generate() -> list[Completion]:
            afresh = self._cached_version != version or not any(r.follow_up for r in requests)
            if afresh:
                self._forget()
            self._cached_version = None  # a call that is cut short leaves the engine half done
            generation = Generation(
                self.engine, self._device, sampling, self._tokenizer.decode, stream, afresh
            )
            return generation.run(requests, self.context_length, self._settings.cache_tokens)

        with torch.no_grad(), self._running(version):
            answers = self._within_memory(generate, repeatable=lambda: not streamed)
        self._cached_version = version
        return answers

    @needing_memory()
    def logprobs(
        self,
        continuations: Sequence[Continuation],
        *,
        temperature: float = 1.0,
        version: str = CURRENT,
    ) -> list[Logprobs]:
        if not continuations:
            return []

        def score() -> list[Logprobs]:
            scores = Scores(continuations, temperature, self._device)
            self.engine.score(continuations, scores)
            return scores.logprobs()

        with torch.no_grad(), self._running(version):
            return self._within_memory(score)

    @needing_memory()
    def differentiate(self, examples: Sequence[Example], update: Update) -> StepResult:
        def backward() -> Loss:
            self._optimizer.zero_grad()
            loss = Loss(examples, update, self._device)
            self.engine.score(examples, loss)
            return loss

        self._forget()
        with torch.enable_grad(), self._running(CURRENT):
            loss = self._within_memory(backward)
        return StepResult(loss.total.item(), None, loss.logprobs())

    def descend(self, update: Update) -> float:
        return self._within_memory(partial(super().descend, update), repeatable=lambda: False)

    def load(self, folder: Path) -> None:
        self.adapt_layers_of(folder)
        super().load(folder)

    def adapt_layers_of(self, folder: Path) -> None:
        """Adapt the layers that a checkpoint does, whatever today's default is."""
        if not self._fits(folder):
            del self.engine, self._model, self._adapter, self.parameters, self._optimizer
            release_memory()
            self._set_up(replace(self._settings, adapter=folder, reset_adapter=False))

    def swap_adapter(self, adapter: Path | None) -> None:
        """Put another adapter on the base model, or none. Not for a backend that is trained."""
        assert self._settings.tuning == "none"
        adapters = filter(None, [self._settings.adapter, adapter])
        self._settings = settings = replace(self._settings, adapter=adapter)
        if not all(map(loading.leaves_base_alone, adapters)):
            del self.engine, self._model, self._adapter
            release_memory()
            self._set_up(settings)
            return
        self._forget()
        if self._adapter:
            self._adapter.unload()
        with loading.room_to_load(settings):
            self._adapter = loading.attach_adapter(self._model, settings) if adapter else None
            self._model.requires_grad_(False).to(self._device)
        self._tokenizer = load_tokenizer(settings.model, adapter)

    def _forget(self) -> None:
        self._cached_version = None
        self.engine.forget()

    def _within_memory(
        self, work: Callable[[], Result], repeatable: Callable[[], bool] = lambda: True
    ) -> Result:
        """Do the work, and do it again on half the budgets whenever the GPU's memory runs out.

        There is no retry on a CPU, whose heap does not shrink and so leaves oneDNN no room.
        """
        while True:
            try:
                return work()
            except Exception as error:
                if not (place := exhausted(error)):
                    raise
                budget = self._settings.token_budget
                can_shrink = budget >= 2 * LEAST_BUDGET and isinstance(self.engine, TreeEngine)
                if not (place == "GPU" and can_shrink and repeatable()):
                    flags = "--token-budget, --cache-tokens or " * can_shrink + "--max-length"
                    raise RunError(
                        f"The {place} ran out of memory, at a --token-budget of {budget}. "
                        f"Lower {flags}, or use {loading.lighter(self._settings)}."
                    ) from error
            self._halve_budgets()  # by now the failed pass's memory is free

    def _halve_budgets(self) -> None:
        before = self._settings
        tokens, cache = before.token_budget // 2, max(before.cache_tokens // 2, 1)
        self._settings = replace(before, token_budget=tokens, cache_tokens=cache)
        self.engine, self._cached_version = TreeEngine(self._model, self._settings), None
        logger.warning(
            "The GPU ran out of memory. Trying again with --token-budget %d and --cache-tokens %d.",
            tokens,
            cache,
        )

    @contextmanager
    def _running(self, version: str) -> Iterator[None]:
        """Put a version's weights in the model, and compute at the chosen precision."""
        weights = {} if version == CURRENT else self._frozen(version)
        weights = weights | {
            name: weights.get(name, self.parameters[name].data).to(dtype)
            for name, dtype in self._rounded.items()
        }
        current = {name: self.parameters[name].data for name in weights}
        try:
            for name, tensor in weights.items():
                self.parameters[name].data = tensor
            fused.prepare(self._model)
            with (
                self._load.giving_way() as adjust,
                self._model.get_input_embeddings().register_forward_pre_hook(adjust),
                torch.autocast(self._device.type, torch.bfloat16, enabled=self._autocast),
            ):
                yield
        finally:
            for name, tensor in current.items():
                self.parameters[name].data = tensor
            for name in self._rounded:
                if (gradient := self.parameters[name].grad) is not None:
                    self.parameters[name].grad = gradient.float()
