"""Muon: momentum whose matrices are made orthogonal before they are applied."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.9
DAMPING = 1e-4  # of the Gram matrix's mean eigenvalue, so that noise is not blown up


def orthogonal(update: Tensor) -> Tensor:
    """Whitens the short side. A stack of experts counts as one tall matrix, which is cheaper."""
    tall = update.reshape(-1, update.shape[-1])
    is_wide = tall.shape[0] < tall.shape[1]
    tall = tall.T if is_wide else tall
    tall = tall / (tall.norm() + 1e-20)
    values, vectors = torch.linalg.eigh(tall.T @ tall)
    inverse_root = (values.clamp(min=0) + DAMPING / len(values)).rsqrt()
    tall = tall @ ((vectors * inverse_root) @ vectors.T)
    result: Tensor = (tall.T if is_wide else tall).reshape(update.shape)
    return result * len(tall) ** 0.5  # a root mean square of about 1, like Adam's


class Muon:
    def __init__(self, weights: Iterable[Tensor]) -> None:
        self.weights = list(weights)
        self.velocities = [torch.zeros_like(weight) for weight in self.weights]

    def step(self, rate: float, decay: float) -> None:
        with torch.no_grad():
            for weight, velocity in zip(self.weights, self.velocities, strict=True):
                if weight.grad is not None:
                    velocity.lerp_(weight.grad, 1 - MOMENTUM)
                    update = orthogonal(weight.grad.lerp_(velocity, MOMENTUM))
                    weight.mul_(1 - rate * decay).sub_(update, alpha=rate)
