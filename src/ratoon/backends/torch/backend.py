"""The `Backend` protocol on PyTorch."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoTokenizer

from ratoon.backends.torch import loading
from ratoon.backends.torch.loss import Loss, Scores
from ratoon.backends.torch.optimizers import make_optimizer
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

TRAINING_STATE = "training.safetensors"


class TorchBackend:
    """One model that both samples and learns, so that its sampler is never stale.

    Attributes:
        engine: The tree engine, or the plain one where the model or the settings rule it out.
        parameters: The trainable weights by name.
    """

    def __init__(self, settings: TorchSettings) -> None:
        self._settings = settings
        self._device = torch.device(settings.device)
        full = settings.tuning == "full"
        self._autocast = full and settings.precision == "bfloat16"
        self._model = loading.load_model(settings)
        self._adapter = None
        if settings.adapter or settings.tuning == "lora":
            self._adapter = loading.attach_adapter(self._model, settings)
        if full and self._adapter:
            self._adapter.merge_and_unload()
            self._adapter = None
        if settings.tuning != "lora":
            self._model.requires_grad_(full)
        self._model.to(self._device)

        self.context_length = loading.context_length(self._model.config)
        self.parameters = {n: p for n, p in self._model.named_parameters() if p.requires_grad}
        self.engine = (
            choose_engine(self._model, settings.token_budget, settings.cache_tokens)
            if settings.prefix_tree
            else PlainEngine(self._model)
        )
        self._tokenizer: Any = AutoTokenizer.from_pretrained(settings.model)
        self._versions: dict[str, dict[str, Tensor]] = {}
        self._read_with: str | None = None
        """The version under which the engine has read what it remembers."""
        self._optimizer = make_optimizer(settings.optimizer, list(self.parameters.values()))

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
        limit = update.max_grad_norm or math.inf
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), limit).item()
        if not math.isfinite(norm):
            raise RunError("The gradient is not finite. Lower --lr, or use --precision float32.")
        self._optimizer.param_groups[0].update(
            lr=update.learning_rate, weight_decay=update.weight_decay
        )
        self._optimizer.step()
        return StepResult(loss.total.item(), norm, loss.logprobs())

    def freeze(self, version: str) -> None:
        self._forget()
        self._versions[version] = {n: p.detach().clone() for n, p in self.parameters.items()}

    def swap_adapter(self, adapter: Path | None) -> None:
        """Put another adapter on the base model, or none. Not for a backend that is trained."""
        assert self._settings.tuning == "none"
        self._forget()
        if self._adapter:
            self._adapter.unload()
        self._settings = replace(self._settings, adapter=adapter)
        self._adapter = loading.attach_adapter(self._model, self._settings) if adapter else None
        self._model.requires_grad_(False).to(self._device)

    def reset_optimizer(self) -> None:
        self._optimizer.state.clear()

    def export(self, folder: Path) -> None:
        if self._adapter:
            self._adapter.save_pretrained(str(folder), save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
        else:
            self._model.save_pretrained(folder)

    def save(self, folder: Path) -> None:
        self.export(folder)
        tensors = {
            f"version/{version}/{name}": tensor
            for version, weights in self._versions.items()
            for name, tensor in weights.items()
        }
        for name, parameter in self.parameters.items():
            for moment, tensor in self._optimizer.state.get(parameter, {}).items():
                tensors[f"optimizer/{moment}/{name}"] = tensor
        save_file(tensors, folder / TRAINING_STATE)

    def load(self, folder: Path) -> None:
        self._forget()
        if self._adapter:
            set_peft_model_state_dict(self._adapter, load_file(folder / loading.ADAPTER_WEIGHTS))
        else:
            self._model.load_state_dict(loading.load_base(str(folder), torch.float32).state_dict())
        self._versions.clear()
        self.reset_optimizer()
        for key, stored in load_file(folder / TRAINING_STATE).items():
            kind, _, rest = key.partition("/")
            label, _, name = rest.rpartition("/")
            tensor = stored.to(self._device, copy=True)
            if kind == "version":
                self._versions.setdefault(label, {})[name] = tensor
            else:
                self._optimizer.state[self.parameters[name]][label] = tensor

    def _forget(self) -> None:
        self._read_with = None
        self.engine.forget()

    @contextmanager
    def _running(self, version: str) -> Iterator[None]:
        """Put a version's weights in the model, and compute at the chosen precision."""
        weights = {} if version == CURRENT else self._versions[version]
        current = {name: self.parameters[name].data for name in weights}
        try:
            for name, tensor in weights.items():
                self.parameters[name].data = tensor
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
