"""Which groups of a family to remove first, and what each costs: the optimal brain surgeon
(Hassibi and Stork 1993) for whole columns, under calibration's Kronecker-factored curvature.

Zeroing the columns S of a layer W, while its others make up for them, costs a divergence of
½ tr(R W_S (H_SS)⁻¹ W_Sᵀ), where H is the inverse of the inputs' curvature C.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from bcdl.compression.quantize.curvature import Curvature
from bcdl.graph.weights import Array

_STEPS = 96  # in which a family is emptied; a wider one loses several groups in each


class Reader(Protocol):
    def losses(self, groups: Tensor) -> Tensor:
        """Of removing each of these alone."""

    def remove(self, groups: Tensor) -> float:
        """Gives the loss."""


class Surgeon:
    """`places` has a row of the weight's columns for each group."""

    def __init__(self, weight: Tensor, rows: Curvature, columns: Tensor, places: Tensor) -> None:
        whitened = torch.cat([rows.rest.sqrt()[:, None] * weight, rows.factor.T @ weight])
        self.weight = whitened.T.to("cpu", torch.float64).contiguous()  # a row for each column
        self.inverse = torch.cholesky_inverse(torch.linalg.cholesky(columns.cpu().double()))
        self.places = places

    def losses(self, groups: Tensor) -> Tensor:
        at = self.places[groups]
        weights, blocks = self.weight[at], self.inverse[at[:, :, None], at[:, None]]
        return torch.linalg.solve(blocks, weights @ weights.mT).diagonal(0, 1, 2).sum(1) / 2

    def remove(self, groups: Tensor) -> float:
        at = self.places[groups].flatten()
        lower = torch.linalg.cholesky(self.inverse[at[:, None], at])
        moves, lost = (
            torch.linalg.solve_triangular(lower, x[at], upper=False)
            for x in (self.inverse, self.weight)
        )
        self.weight.addmm_(moves.T, lost, alpha=-1)
        self.inverse.addmm_(moves.T, moves, alpha=-1)
        return float(lost.square().sum()) / 2


class Independent:
    """Nothing makes up for a group: the layer's inputs could not be seen, or are too many."""

    def __init__(self, losses: Tensor) -> None:
        self._losses = losses.cpu().double()

    def losses(self, groups: Tensor) -> Tensor:
        return self._losses[groups]

    def remove(self, groups: Tensor) -> float:
        return float(self._losses[groups].sum())


def ranked(count: int, readers: Sequence[Reader]) -> tuple[list[int], Array]:
    """All groups but one, in the order of removal, and the loss with so many gone, from 0 on."""
    alive, order, losses = torch.arange(count), [], [0.0]
    while len(alive) > 1:
        places = (
            torch.stack([reader.losses(alive) for reader in readers]).sum(0).argsort(stable=True)
        )
        step = min(-(-count // _STEPS), len(alive) - 1)
        gone, alive = alive[places[:step]], alive[places[step:]]
        order += gone.tolist()
        losses += [sum(reader.remove(gone) for reader in readers) / step] * step
    return order, np.cumsum(losses)
