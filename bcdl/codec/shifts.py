"""A column whose weights are all multiples of a power of two is coded without those bits. That
gives it a step of its own, at no cost in memory."""

import numpy as np

from bcdl.graph.limits import MAX_MAGNITUDE
from bcdl.graph.weights import Array

MAX_SHIFT = 8
_BITS = 4  # at most, that a column's shift takes to store


def shifts_of(values: Array) -> Array | None:
    """Shaped as one row is, if they pay or are needed."""
    together = np.bitwise_or.reduce(values, axis=0, keepdims=True).astype(np.int32)
    shifts = (np.frexp(together & -together)[1] - 1).clip(0, MAX_SHIFT).astype(np.int32)
    if not shifts.any():
        return None
    pays = (shifts * np.count_nonzero(values, axis=0)).sum() > 64 + _BITS * shifts.size
    return shifts if pays or max(values.max(), -values.min()) > MAX_MAGNITUDE else None


def unshifted(values: Array) -> Array:
    return values if (shifts := shifts_of(values)) is None else values >> shifts
