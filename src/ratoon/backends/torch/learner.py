"""The weights under training: their optimizer, their frozen versions and their files."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from ratoon.backends.memory import needing_memory
from ratoon.backends.torch import loading
from ratoon.backends.torch.conversion import PREFIX, renaming
from ratoon.backends.torch.loading import TorchSettings
from ratoon.backends.torch.vocabulary import load_tokenizer
from ratoon.core.backend import BASE, CURRENT, Example, StepResult, Update
from ratoon.core.errors import RunError

ADAM_BETAS = 0.9, 0.95
ADAM_EPSILON = 1e-8

MUON_MOMENTUM = 0.9
ADAMW_STEP_SIZE = 0.2
"""The typical RMS of an AdamW step, as a multiple of the learning rate. Muon is scaled to it."""
NEWTON_SCHULZ = 3.4445, -4.775, 2.0315
NEWTON_SCHULZ_ROUNDS = 5

TRAINING_STATE = "training.safetensors"

_copying = needing_memory(
    "as the weights were copied", "Use --lora, a lower --lora-rank or a smaller model."
)


def make_optimizer(
    name: Literal["adamw", "muon"], parameters: list[torch.nn.Parameter]
) -> torch.optim.Optimizer:
    groups = [{"params": parameters}]  # unlike a plain list, this may be empty
    if name == "muon":
        return Muon(groups, {"lr": 0.0, "weight_decay": 0.0})
    return torch.optim.AdamW(groups, betas=ADAM_BETAS, eps=ADAM_EPSILON, fused=True)


class Muon(torch.optim.Optimizer):
    """The Muon optimizer: Nesterov momentum, orthogonalised for each weight matrix.

    This is `torch.optim.Muon` with ``match_rms_adamw``, but in float32 and on all matrices of a
    shape at once. That one goes matrix by matrix in bfloat16, which takes half a second for an
    adapter on a CPU that has to emulate it.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                by_shape[parameter.shape].append(parameter)
        for shape, parameters in by_shape.items():
            directions = _orthogonalise(torch.stack([self._look_ahead(p) for p in parameters]))
            size = group["lr"] * ADAMW_STEP_SIZE * max(shape) ** 0.5
            for parameter, direction in zip(parameters, directions, strict=True):
                parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=size)

    def _look_ahead(self, parameter: Tensor) -> Tensor:
        assert parameter.grad is not None
        momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
        return parameter.grad.lerp(momentum.lerp_(parameter.grad, 1 - MUON_MOMENTUM), MUON_MOMENTUM)


def _orthogonalise(matrices: Tensor) -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(NEWTON_SCHULZ_ROUNDS):
        gram = matrices @ matrices.mT
        matrices = a * matrices + (b * gram + c * gram @ gram) @ matrices
    return matrices


class Learner(ABC):
    """The half of a local `Backend` that does not depend on what computes the gradient.

    Attributes:
        parameters: The trainable weights by name.
    """

    def __init__(self, model: PreTrainedModel, settings: TorchSettings) -> None:
        self._settings = settings
        self._device = torch.device(settings.device)
        self._model = model
        self._adapter = None
        self._rename = renaming(model)
        """Checkpoints of a text model that was cut out of a multimodal one have other names."""
        full = settings.tuning == "full"
        if settings.adapter or settings.tuning == "lora":
            self._adapter = loading.attach_adapter(model, settings)
        if full and self._adapter:
            loading.merge(self._adapter)
            self._adapter = None
        self._brought_embeddings = False
        """The adapter came with embeddings. They are frozen, so PEFT must be told to save them."""
        if self._adapter and settings.adapter and not settings.reset_adapter:
            own = get_peft_model_state_dict(self._adapter, save_embedding_layers=False)
            brought = (
                key for key in loading.adapter_shapes(settings.adapter) if ".lora_" not in key
            )
            self._brought_embeddings = any(self._own(key) not in own for key in brought)
        if settings.tuning != "lora":
            model.requires_grad_(full)
        model.to(self._device)

        self.context_length = loading.context_length(model.config)
        self.parameters = {n: p for n, p in model.named_parameters() if p.requires_grad}
        self._tokenizer = load_tokenizer(settings.model, settings.adapter)
        self._versions: dict[str, dict[str, Tensor]] = {}
        self._optimizer = make_optimizer(settings.optimizer, list(self.parameters.values()))

    @property
    def device(self) -> torch.device:
        return self._device

    def train_step(self, examples: Sequence[Example], update: Update) -> StepResult:
        found = self.differentiate(examples, update)
        return replace(found, grad_norm=self.descend(update))

    @abstractmethod
    def differentiate(self, examples: Sequence[Example], update: Update) -> StepResult:
        """Compute the loss's gradient into ``.grad``, where other learners' may be added."""

    def gradient(self) -> Tensor:
        """The gradient from `differentiate` as one vector, which can be added to other learners'.

        It ends with a 1 for each weight that has a gradient. The optimizer leaves the others alone.
        """
        weights = self.parameters.values()
        reached = torch.tensor([p.grad is not None for p in weights], device=self._device)
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in weights]
        return _joined([*parts, reached.float()])

    def assign_gradient(self, gradient: Tensor) -> None:
        count = len(self.parameters)
        parts, reached = self._parted(gradient[:-count]), gradient[-count:].tolist()
        for (name, parameter), has_gradient in zip(self.parameters.items(), reached, strict=True):
            parameter.grad = parts[name] if has_gradient else None

    def descend(self, update: Update) -> float:
        """Clip the gradient and take an optimizer step. Returns the norm before clipping."""
        self._forget()
        limit = update.max_grad_norm or math.inf
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), limit).item()
        if not math.isfinite(norm):
            raise RunError(
                f"The gradient is not finite. Lower --lr from {update.lr:g}, "
                "or in bfloat16 try --precision float32."
            )
        self._optimizer.param_groups[0].update(lr=update.lr, weight_decay=update.weight_decay)
        self._optimizer.step()
        return norm

    def weights(self, version: str) -> Tensor:
        """A copy of a version's weights, as one vector."""
        weights = self.parameters if version == CURRENT else self._frozen(version)
        return _joined(weights[name] for name in self.parameters)

    def assign(self, weights: Tensor, version: str = CURRENT) -> None:
        """Take another learner's `weights`."""
        self._forget()
        parts = self._parted(weights.to(self._device))
        if version != CURRENT:
            self._versions[version] = parts
            return
        with torch.no_grad():
            for name, parameter in self.parameters.items():
                parameter.copy_(parts[name])

    @_copying
    def freeze(self, version: str) -> None:
        self._forget()
        self._versions[version] = {n: p.detach().clone() for n, p in self.parameters.items()}

    def reset_optimizer(self) -> None:
        self._optimizer.state.clear()

    @_copying
    def export(self, folder: Path) -> None:
        if self._adapter:
            self._adapter.save_pretrained(
                str(folder), save_embedding_layers=self._brought_embeddings
            )
            (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
        else:
            loading.save_model(self._model, folder)

    @_copying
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

    @_copying
    def load(self, folder: Path) -> None:
        self._forget()
        if not self._fits(folder):
            raise RunError(
                f"{folder} adapts other layers than this run. Start from it by --adapter."
            )
        if self._adapter:
            saved = load_file(folder / loading.ADAPTER_WEIGHTS)
            set_peft_model_state_dict(self._adapter, {self._own(k): t for k, t in saved.items()})
        else:
            saved = loading.load_base(str(folder), torch.float32).state_dict()
            own = {self._rename(name): tensor for name, tensor in saved.items()}
            self._model.load_state_dict(self._model.state_dict() | own)
        self._versions.clear()
        self.reset_optimizer()
        for key, stored in load_file(folder / TRAINING_STATE).items():
            kind, _, rest = key.partition("/")
            label, _, name = rest.rpartition("/")
            name, tensor = self._rename(name), stored.to(self._device, copy=True)
            if kind == "version":
                self._versions.setdefault(label, {})[name] = tensor
            else:
                self._optimizer.state[self.parameters[name]][label] = tensor

    def _parted(self, vector: Tensor) -> dict[str, Tensor]:
        parts = vector.split([parameter.numel() for parameter in self.parameters.values()])
        return {n: t.view_as(p) for (n, p), t in zip(self.parameters.items(), parts, strict=True)}

    def _frozen(self, version: str) -> dict[str, Tensor]:
        if version != BASE:
            return self._versions[version]
        return {n: p.detach() * ("lora_B" not in n) for n, p in self.parameters.items()}

    def _fits(self, folder: Path) -> bool:
        """Whether a checkpoint adapts the same layers as this learner."""
        if not self._adapter:
            return True
        own = get_peft_model_state_dict(
            self._adapter, save_embedding_layers=self._brought_embeddings
        )
        return set(own) == set(map(self._own, loading.adapter_shapes(folder)))

    def _own(self, key: str) -> str:
        return PREFIX + self._rename(key.removeprefix(PREFIX))

    @abstractmethod
    def _forget(self) -> None:
        """Drop whatever was derived from the weights, which are about to change."""


def _joined(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])
