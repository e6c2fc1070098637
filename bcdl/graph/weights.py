"""A layer's numbers, before and after rounding."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def along_channels(vector: Array, rank: int) -> Array:
    """One value for each channel, shaped to broadcast against `rank` axes, channels first."""
    return vector.reshape(-1, *[1] * (rank - 1))


@dataclass(frozen=True, eq=False)
class Weights:
    """Row r of the weight is `values[r] * step[r]`; a `step` of length 1 serves every row."""

    values: Array
    step: Array
    bias: Array
    bias_step: float = 0.0

    @property
    def real(self) -> Array:
        step = along_channels(self.step, self.values.ndim)
        return np.multiply(self.values, step, dtype=step.dtype)

    @property
    def bits(self) -> int:
        """The fixed width that holds every value, sign included."""
        raise NotImplementedError


class FloatWeights(Weights):
    """Not rounded. `step` starts as the gain that was folded in from a normalisation, and is
    widened to the rounding step; `bias_step` is 0 until then."""

    @classmethod
    def of(cls, weight: Array, bias: Array) -> "FloatWeights":
        return cls(weight, np.ones(1, weight.dtype), bias)

    @property
    def bits(self) -> int:
        return 32


class QuantisedWeights(Weights):
    """What a file holds: int32 `values` within ±32767, steps from `graph.steps`, and a `bias` of
    multiples of `bias_step`."""

    @property
    def bits(self) -> int:
        return int(np.abs(self.values).max()).bit_length() + 1
