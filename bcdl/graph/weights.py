"""A layer's numbers, before and after rounding."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from math import prod
from typing import TYPE_CHECKING, Any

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

    A file holds int32 values within ±32767 (times a column's power of two, if it has weights
    only), steps from `graph.steps`, and a bias of multiples of
    `bias_step`. Before rounding the values are floats, and `step` starts as the gain that was
    folded in from a normalisation.

    A large model's values are *deferred*: each read of `values` makes them anew, from the model, a
    file or the disk. `shape` and `size` read nothing, and `but` and `mapped` keep them deferred.
    """

    values: Array
    step: Array
    bias: Array
    bias_step: float = 0.0
    levels: tuple[int, ...] = ()  # if any, every value is one of these, and steps may be negative

    def __post_init__(self) -> None:
        rows, columns = self.shape[0], prod(self.shape[1:])
        down, across = (*self.step.shape, 1)[:2]
        fits = down in (1, rows) and across and not columns % across
        require(fits, f"steps of shape {self.step.shape} do not divide {rows} x {columns} weights")

    @classmethod
    def of(cls, weight: Array, bias: Array) -> "Weights":
        return cls(weight, np.ones(1, weight.dtype), bias)

    def deferred(self, make: Callable[[], Array]) -> "Weights":
        """With values from `make`, of the shape and type that they have now."""
        new = copy(self)
        vars(new).pop("values", None)
        blank = np.broadcast_to(np.zeros((), self._outline.dtype), self.shape)
        vars(new).update(_make=make, _blank=blank)
        return new

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Array:
            if name == "values" and self.is_deferred:
                return self._make()
            raise AttributeError(name)

    @property
    def is_deferred(self) -> bool:
        return "_make" in vars(self)

    @property
    def _outline(self) -> Array:
        return vars(self)["_blank" if self.is_deferred else "values"]

    def but(self, **changes: Any) -> "Weights":
        """With another step or bias."""
        new = replace(self, values=self._outline, **changes)
        return new.deferred(vars(self)["_make"]) if self.is_deferred else new

    def mapped(self, change: Callable[[Array], Array]) -> "Weights":
        """With other values, of the same shape and kind."""
        if self.is_deferred:
            return self.deferred(lambda: change(self.values))
        return replace(self, values=change(self.values))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._outline.shape

    @property
    def size(self) -> int:
        return self._outline.size

    @property
    def block(self) -> tuple[int, int]:
        """The rows and columns that share a step."""
        down, across = (*self.step.shape, 1)[:2]
        return self.shape[0] // down, prod(self.shape[1:]) // across

    def spread(self, by_block: Array) -> Array:
        """Something shaped as `step` is, so that it broadcasts against the values."""
        if by_block.ndim == 1:
            return along_channels(by_block, len(self.shape))
        return by_block.repeat(self.block[1], 1).reshape(-1, *self.shape[1:])

    @property
    def real(self) -> Array:
        return np.multiply(self.values, self.spread(self.step), dtype=self.step.dtype)

    def indices(self, values: Array) -> Array:
        """The places of these among the levels."""
        places = np.full(2 * max(map(abs, self.levels)) + 1, -1, np.int32)
        places[list(self.levels)] = np.arange(len(self.levels))
        found = places.take(values)  # negative values index it from its end
        require(found.min() >= 0, "a value is none of its layer's levels")
        return found

    @property
    def is_quantised(self) -> bool:
        return self._outline.dtype.kind == "i"

    @property
    def bits(self) -> int:
        """The fixed width that holds every value, sign included."""
        if self.levels:
            return (len(self.levels) - 1).bit_length()
        return int(np.abs(self.values).max()).bit_length() + 1 if self.is_quantised else 32
