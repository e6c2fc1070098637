"""A large curvature matrix kept in little memory: its diagonal and its strongest directions."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from bcdl.capture.paged import stowed
from bcdl.methods.products import fast_linear
from bcdl.scratch import Scratch

TINY = 1e-30  # keeps a divisor from zero, and its reciprocal within float32
_CACHED_ROWS = 64
_RESOLVED = 1e-5  # of the largest eigenvalue; below it float32 holds only noise


class Curvature(NamedTuple):
    """The matrix diag(rest) + factor @ factor.T."""

    rest: Tensor
    factor: Tensor

    @classmethod
    def of_diagonal(cls, diagonal: Tensor) -> "Curvature":
        return cls(diagonal, diagonal.new_zeros(len(diagonal), 0))

    @property
    def diagonal(self) -> Tensor:
        return self.rest + self.factor.square().sum(1)

    def dense(self) -> Tensor:
        return torch.addmm(self.rest.diag(), self.factor, self.factor.T)

    def scaled(self, scale: Tensor | float) -> "Curvature":
        """Times a number; or for a vector s, diag(√s) @ self @ diag(√s)."""
        return Curvature(self.rest * scale, (self.factor.T * scale**0.5).T)

    def plus(self, diagonal: Tensor) -> "Curvature":
        return Curvature(self.rest + diagonal, self.factor)

    def stowed(self, scratch: Scratch | None) -> "Curvature":
        return Curvature(self.rest, stowed(self.factor, scratch))

    def spectrum(self) -> Tensor:
        """Roughly the eigenvalues, largest first."""
        values = self.rest.sort(descending=True).values
        strong = torch.linalg.eigvalsh((self.factor.T @ self.factor).cpu()).flip(0).clamp(min=0)
        values[: len(strong)] += strong.to(values.device)
        return values


class Sketch:
    """Sums AᵀA over blocks of rows A, without ever holding the sum M.

    It keeps M's diagonal, and MΩ for a random Ω. Nyström's approximation MΩ (ΩᵀMΩ)⁺ ΩᵀM is then
    below M in every direction, and equal to it if M's rank is at most Ω's. What it misses goes on
    the diagonal.
    """

    def __init__(
        self, size: int, rank: int, device: torch.device, scratch: Scratch | None = None
    ) -> None:
        self.diagonal, self.scratch = torch.zeros(size, device=device), scratch
        self.product = stowed(torch.zeros(size, min(size, rank), device=device), scratch)

    def add(self, rows: Tensor) -> None:
        self.diagonal += sum(part.square().sum(0) for part in rows.split(_CACHED_ROWS))
        if self.product.numel():
            added = fast_linear(
                rows.T, fast_linear(rows, _directions(*self.product.shape, self.product.device).T).T
            )
            self.product = stowed(added.add_(self.product), self.scratch)

    def curvature(self) -> Curvature:
        # Not every device has eigh, and this matrix is small.
        core = (
            (_directions(*self.product.shape, self.product.device).T @ self.product).cpu().double()
        )
        scale = core.diagonal().clamp(min=torch.finfo().tiny).rsqrt()
        values, vectors = torch.linalg.eigh(scale[:, None] * (core + core.T) / 2 * scale)
        kept = values > _RESOLVED * values[-1:].clamp(min=1)
        whitening = scale[:, None] * vectors[:, kept] * values[kept].rsqrt()
        factor = self.product @ whitening.float().to(self.product.device)
        return Curvature((self.diagonal - factor.square().sum(1)).clamp(min=0), factor)


@lru_cache(4)  # a model has few widths
def _directions(size: int, rank: int, device: torch.device) -> Tensor:
    if size == rank:
        return torch.eye(size, device=device)
    return torch.randn(size, rank, generator=torch.Generator().manual_seed(size)).to(device)


def typical(values: Tensor) -> Tensor:
    """The median of the positive values along the last axis, which outliers and dead units both
    leave alone. It is 0 if there are none."""
    ranked = values.sort(descending=True).values
    return ranked.gather(-1, (values > 0).sum(-1, keepdim=True) // 2).clamp(min=0)
