"""One layer as rounding sees it: a matrix, and the curvature along its rows and columns."""

from dataclasses import dataclass
from math import isqrt

import torch
import torch.nn.functional as F
from torch import Tensor

from bcdl.compression.quantize.blocks import Blocks
from bcdl.compression.quantize.curvature import TINY, Curvature, typical

MAX_COLUMNS = 8192  # a whole C then takes 256 MB, and some seconds to factorise
_LIFT = 2.0**50  # its square is near the top of float32's range
_UNCORRELATED = 1e-9  # a smaller correlation is lost in float32


@dataclass(frozen=True)
class Layer:
    """What is to be rounded. Rows form one or more equal groups, each with inputs of its own."""

    weight: Tensor  # (rows, columns)
    bias: Tensor
    rows: Curvature
    bias_curvature: float
    columns: Tensor | None = None  # (groups, columns, columns); None to round to the nearest
    mean: Tensor | None = None  # of the inputs, (groups, columns)
    kept: Tensor | None = None  # in a pruned layer, the weights that may be nonzero
    wide: Curvature | None = None  # in place of `columns`, where those would be too many
    coarsest: Tensor | None = None  # each row's step, as a share of its root mean square
    blocks: Blocks | None = None  # a runtime's grid, in place of a step for each row

    @property
    def density(self) -> float:
        """Among the rows and columns that are in use."""
        if self.kept is None:
            return 1.0
        return int(self.kept.sum()) / max(1, int(self.kept.any(0).sum() * self.kept.any(1).sum()))

    @property
    def variances(self) -> Tensor:
        """The mean square of each row's weights."""
        count = self.weight.shape[1] if self.kept is None else self.kept.sum(1).clamp(min=1)
        return (torch.linalg.vector_norm(self.weight, dim=1).square() / count).clamp(min=TINY)

    @property
    def coarsest_steps(self) -> Tensor:
        return (torch.inf if self.coarsest is None else self.coarsest) * self.variances.sqrt()

    def bias_for(self, weight: Tensor) -> Tensor:
        """The bias that keeps the mean output, with this weight instead."""
        if self.mean is None or not len(self.bias):
            return self.bias
        lost = (self.weight - weight).unflatten(0, (len(self.mean), -1))
        return self.bias + (lost @ self.mean[:, :, None]).flatten()


def widest(weights: int) -> int:
    """The most columns of a whole C, in a model of this size. A large model has room for a C of an
    eighth of its weights, which holds the widest layer of a language model."""
    return max(MAX_COLUMNS, isqrt(weights // 8))


def damp(columns: Tensor, doubt: float, density: float) -> Tensor:
    """Adds the ridge to C, in place. In a pruned layer only a share of a weight's neighbours can
    make up for it, which on average scales all but the diagonal by that share."""
    diagonal = columns.diagonal(0, 1, 2).clamp(min=0)
    rounding_errors = 1e-4 * diagonal + 1e-6 * diagonal.mean(1, keepdim=True) + 1e-12
    columns *= density
    columns.diagonal(0, 1, 2).copy_(diagonal + doubt * typical(diagonal) + rounding_errors)
    return columns


def cholesky(columns: Tensor) -> Tensor:
    """The lower factor. Nearly dead inputs have such small covariances that their products would
    be subnormal, which is many times slower on a CPU. So they are dropped, or scaled up."""
    scale = _LIFT * columns.diagonal(0, 1, 2).rsqrt()[:, :, None]
    lifted = F.hardshrink((columns * scale).mul_(scale.mT), _UNCORRELATED * _LIFT**2)
    return torch.linalg.cholesky(lifted).div_(scale)
