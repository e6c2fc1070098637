"""A layer's numbers, before and after rounding."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bcdl.errors import require

Array = NDArray[Any]


def along_channels(vector: Array, rank: int) -> Array:
    """One value for each channel, shaped to broadcast against `rank` axes, channels first."""
    return vector.reshape(-1, *[1] * (rank - 1))


@dataclass(frozen=True, eq=False)
class Weights:
    """Each weight is its value times the step of its block. A row is one output's, and its other
    axes count as one. `step` has an entry for each block of rows, and may have a second axis with
    one for each block of columns. Graphs have no such second axis.

    So its shape is (1,) for one step in all, (rows,) for one in each row, (1, columns) for one in
    each column, and (rows, columns / 32) for blocks of 32.

    A file holds int32 values within ±32767, steps from `graph.steps`, and a bias of multiples of
    `bias_step`. Before rounding the values are floats, and `step` starts as the gain that was
    folded in from a normalisation.
    """

    values: Array
    step: Array
    bias: Array
    bias_step: float = 0.0

    def __post_init__(self) -> None:
        rows, columns = len(self.values), prod(self.values.shape[1:])
        down, across = (*self.step.shape, 1)[:2]
        fits = down in (1, rows) and across and not columns % across
        require(fits, f"steps of shape {self.step.shape} do not divide {rows} x {columns} weights")

    @classmethod
    def of(cls, weight: Array, bias: Array) -> "Weights":
        return cls(weight, np.ones(1, weight.dtype), bias)

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a step."""
        down, across = (*self.step.shape, 1)[:2]
        return len(self.values) // down, prod(self.values.shape[1:]) // across

    def spread(self, by_block: Array) -> Array:
        """Something shaped as `step` is, so that it broadcasts against the values."""
        if by_block.ndim == 1:
            return along_channels(by_block, self.values.ndim)
        return by_block.repeat(self.block[1], 1).reshape(-1, *self.values.shape[1:])

    @property
    def real(self) -> Array:
        return np.multiply(self.values, self.spread(self.step), dtype=self.step.dtype)

    @property
    def is_quantised(self) -> bool:
        return self.values.dtype.kind == "i"

    @property
    def bits(self) -> int:
        """The fixed width that holds every value, sign included."""
        return int(np.abs(self.values).max()).bit_length() + 1 if self.is_quantised else 32
