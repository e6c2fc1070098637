"""Scaling sums by real factors in 32-bit arithmetic, with no overflow for any input."""

from dataclasses import dataclass
from math import floor, log2

import numpy as np

from bcdl.export.integer.cells import TooFine
from bcdl.graph.weights import Array

LIMIT = 2**31 - 1
_GAIN_BITS = 15  # more would only take flash
_BIAS_BITS = 20
_MAX_SHIFT = 30
_LEAST_GAIN_UNIT = 128  # rounding it then changes a gain by less than half a percent
_HARMLESS = 2**-9  # of the largest result
_BIAS_UNIT = 1 / 4  # of a cell, for biases that lie on no coarser grid


@dataclass(frozen=True, eq=False)
class Rescale:
    """`((sum >> pre) * gain + bias * unit + offset) >> post`, with a gain and a bias by row."""

    pre: int
    gains: Array
    biases: Array
    unit: int
    offset: int
    post: int

    @classmethod
    def of(
        cls,
        bounds: Array,
        factors: Array,
        terms: Array,
        grid: float,
        zero: float,
        top: int,
        spare: float = 0,
    ) -> "Rescale":
        """Close to `sum * factors + terms + zero`, for results up to `top` and sums within
        `bounds`. The terms may be multiples of `grid`. It leaves room to add `spare`."""
        reach = float((bounds * factors + np.abs(terms)).max()) + abs(zero) + spare + 1
        on_grid = grid > _BIAS_UNIT and np.allclose(terms / grid, np.rint(terms / grid), 0, 0.01)
        least = max(_BIAS_UNIT, np.abs(terms).max() / 2**_BIAS_BITS)
        unit = max(grid, least) if on_grid else least
        swing = np.clip((bounds * factors).max(), 1, top)  # a bias takes none of a product's bits
        for post in range(min(_MAX_SHIFT, floor(log2(LIMIT / reach))), -1, -1):
            # A larger `pre` loses the sum's low bits, and a smaller one the gain's.
            balance = min((log2(swing) + post) / 2, _GAIN_BITS - 0.51)
            pre = int(np.clip(round(balance - post - log2(factors.max() or 1)), 0, _MAX_SHIFT))
            gains = _whole(factors * 2.0 ** (pre + post))
            # A term beyond the results' range is there to cancel a mean of the sums. So it must
            # be off by the same share as the rounded gain, or that error would multiply the mean.
            shares = gains / np.where(factors, factors, np.inf) / 2.0 ** (pre + post)
            harmed = (np.abs(terms) > top) & (np.abs(terms * (shares - 1)) > _HARMLESS * top)
            matched = np.where(harmed & (gains > 0), shares, 1) * terms
            finest = unit if (matched == terms).all() else least
            whole_unit = int(np.clip(round(finest * 2**post), 1, LIMIT))
            biases = np.rint(matched * 2**post / whole_unit).astype(np.int64)
            rescale = cls(pre, gains, biases, whole_unit, round((zero + 0.5) * 2**post), post)
            room = LIMIT - spare * 2**post - (top + 1) * bool(spare)  # as that gain is rounded
            if gains.max() < 1 << _GAIN_BITS and rescale.largest(bounds) <= room:
                return rescale
        raise TooFine

    @property
    def gain_unit(self) -> int:
        return int(np.gcd.reduce(self.gains)) or 1

    def largest(self, bounds: Array) -> int:
        """No number on the way is larger, if no sum is larger than its row's bound."""
        products = ((bounds >> self.pre) + 1) * self.gains
        return int((products + np.abs(self.biases) * self.unit).max()) + abs(self.offset)

    def apply(self, sums: Array, added: Array | int = 0) -> Array:
        gains, biases = self.gains[:, None, None], self.biases[:, None, None]
        return ((sums >> self.pre) * gains + biases * self.unit + self.offset + added) >> self.post


def _whole(gains: Array) -> Array:
    """A file's steps are 8 to 15 times a power of two, so gains often are small multiples of one
    unit. They stay so, as they then take a third of the bits."""
    for eighths in range(8, 16):
        unit = gains.min() / eighths
        if unit >= _LEAST_GAIN_UNIT and np.allclose(gains / unit, np.rint(gains / unit), 0, 1e-3):
            return np.rint(gains / unit).astype(np.int64) * round(unit)
    return np.rint(gains).astype(np.int64)
