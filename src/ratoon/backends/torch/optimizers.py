"""The optimizers. Their learning rate and weight decay are set at each step."""

from collections import defaultdict
from typing import Any, Literal

import torch
from torch import Tensor

ADAM_BETAS = 0.9, 0.95
ADAM_EPSILON = 1e-8

MOMENTUM = 0.9
ADAMW_STEP_SIZE = 0.2
"""The usual root mean square of an AdamW step, in learning rates."""

NEWTON_SCHULZ = 3.4445, -4.775, 2.0315
NEWTON_SCHULZ_ROUNDS = 5


def make_optimizer(
    name: Literal["adamw", "muon"], parameters: list[torch.nn.Parameter]
) -> torch.optim.Optimizer:
    groups = [{"params": parameters}]  # unlike a plain list, this may be empty
    if name == "muon":
        return Muon(groups, {"lr": 0.0, "weight_decay": 0.0})
    return torch.optim.AdamW(groups, betas=ADAM_BETAS, eps=ADAM_EPSILON, fused=True)


class Muon(torch.optim.Optimizer):
    """Steps along each matrix's Nesterov momentum, with its singular values evened out.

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
        return parameter.grad.lerp(momentum.lerp_(parameter.grad, 1 - MOMENTUM), MOMENTUM)


def _orthogonalise(matrices: Tensor) -> Tensor:
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(NEWTON_SCHULZ_ROUNDS):
        gram = matrices @ matrices.mT
        matrices = a * matrices + (b * gram + c * gram @ gram) @ matrices
    return matrices
