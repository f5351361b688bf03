"""The `Backend` protocol on PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from ratoon.backends.torch import loading
from ratoon.backends.torch.layers import FusedLora
from ratoon.backends.torch.learner import Learner
from ratoon.backends.torch.loss import Loss, Scores
from ratoon.backends.torch.plain_engine import PlainEngine
from ratoon.backends.torch.sampling import Generation
from ratoon.backends.torch.selection import choose_engine
from ratoon.backends.torch.settings import TorchSettings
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


class TorchBackend(Learner):
    """One model that both samples and learns, so that its sampler is never stale.

    Attributes:
        engine: The tree engine, or the plain one where the model or the settings rule it out.
    """

    def __init__(self, settings: TorchSettings) -> None:
        super().__init__(loading.load_model(settings), settings)
        self._autocast = settings.tuning == "full" and settings.precision == "bfloat16"
        self._fold()
        self.engine = (
            choose_engine(self._model, settings.token_budget, settings.cache_tokens)
            if settings.prefix_tree
            else PlainEngine(self._model)
        )
        self._read_with: str | None = None
        """The version under which the engine has read what it remembers."""

    def sample(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        *,
        version: str = CURRENT,
        on_token: Callable[[int, int], None] | None = None,
    ) -> list[Completion]:
        afresh = self._read_with != version or not any(request.follow_up for request in requests)
        if afresh:
            self._forget()
        self._read_with = None  # a call that is cut short leaves the engine half done
        generation = Generation(
            self.engine, self._device, sampling, self._tokenizer.decode, on_token, afresh
        )
        with torch.no_grad(), self._running(version):
            answers = generation.run(requests, self.context_length, self._settings.cache_tokens)
        self._read_with = version
        return answers

    def logprobs(
        self,
        continuations: Sequence[Continuation],
        *,
        temperature: float = 1.0,
        version: str = CURRENT,
    ) -> list[Logprobs]:
        if not continuations:
            return []
        scores = Scores(continuations, temperature, self._device)
        with torch.no_grad(), self._running(version):
            self.engine.score(continuations, scores)
        return scores.logprobs()

    def train_step(self, examples: Sequence[Example], update: Update) -> StepResult:
        self._forget()
        loss = Loss(examples, update, self._device)
        self._optimizer.zero_grad()
        with torch.enable_grad(), self._running(CURRENT):
            self.engine.score(examples, loss)
        norm = self._descend(update)
        return StepResult(loss.total.item(), norm, loss.logprobs())

    def swap_adapter(self, adapter: Path | None) -> None:
        """Put another adapter on the base model, or none. Not for a backend that is trained."""
        assert self._settings.tuning == "none"
        self._forget()
        if self._adapter:
            self._adapter.unload()
        self._settings = replace(self._settings, adapter=adapter)
        self._adapter = loading.attach_adapter(self._model, self._settings) if adapter else None
        self._model.requires_grad_(False).to(self._device)

    def _forget(self) -> None:
        self._read_with = None
        self.engine.forget()

    def _fold(self) -> None:
        for layer in self._model.modules():
            if isinstance(layer, FusedLora):
                layer.fold()

    @contextmanager
    def _running(self, version: str) -> Iterator[None]:
        """Put a version's weights in the model, and compute at the chosen precision."""
        weights = {} if version == CURRENT else self._versions[version]
        current = {name: self.parameters[name].data for name in weights}
        try:
            for name, tensor in weights.items():
                self.parameters[name].data = tensor
            self._fold()
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self._autocast):
                yield
        except torch.OutOfMemoryError as error:
            raise RunError(
                "The GPU ran out of memory. Lower --token-budget, --cache-tokens or --max-length, "
                "or use a smaller model."
            ) from error
        finally:
            for name, tensor in current.items():
                self.parameters[name].data = tensor
