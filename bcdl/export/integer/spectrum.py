"""The audio front end in integers, a frame at a time.

Hartley's transform keeps a real frame real, so it works in place, in 16 bits a sample. The frame
shares one exponent, which rises only when a pass could overflow.
"""

from dataclasses import dataclass
from math import log2, prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bcdl.export.integer.cells import BYTE, SHORT, Unsupported, View
from bcdl.export.integer.steps import Step
from bcdl.export.memory import Buffer
from bcdl.graph import ops
from bcdl.graph.weights import Array

_UNIT_BITS = 14  # of a cosine's fraction
_SAFE_BITS = 13  # a pass multiplies by less than 2.42, so it can take this many bits as they are
_MANTISSA_BITS = 16


@dataclass(frozen=True, eq=False)
class Spectrum(Step):
    op: ops.LogMel
    fraction: int  # bits of a level that lie behind the point

    @classmethod
    def of(cls, op: ops.LogMel, x: View) -> tuple["Spectrum", View]:
        if not (x.buffer.name and x.buffer.kind == SHORT and x.is_whole and x.scale == 1):
            raise Unsupported("on anything but the model's own input")
        loudest = 2 * log2(op.frame << 15) - op.floor
        fraction, shape = 3 if loudest <= 32 else 2, op.shape(x.places.shape)
        places = np.arange(prod(shape)).reshape(shape)
        y = View(Buffer(places.size, BYTE), places, 2.0**-fraction)
        return cls((x.buffer,), y.buffer, 0, op, fraction), y

    @property
    def work(self) -> int:
        return self.op.frame * SHORT.itemsize

    @property
    def cosines(self) -> Array:
        """Of the first quarter of a turn, both ends included."""
        turns = np.arange(self.op.frame // 4 + 1) / self.op.frame
        return np.rint(np.cos(2 * np.pi * turns) * (1 << _UNIT_BITS)).astype(SHORT)

    def apply(self, x: Array) -> Array:
        op, quarter = self.op, self.cosines.astype(np.int32)
        half = np.r_[quarter, -quarter[-2::-1]]
        cosines = np.r_[half, half[-2:0:-1]]
        frames = sliding_window_view(x.astype(np.int32), op.frame, 1)[:, :: op.hop]
        windowed = frames * ((1 << _UNIT_BITS) - cosines) + (1 << _UNIT_BITS) >> _UNIT_BITS + 1
        bins, exponents = _hartley(windowed.reshape(-1, op.frame).T, cosines)
        squares = np.square(bins, dtype=np.int64)
        doubled = (squares + np.roll(squares[::-1], 1, 0))[: op.frame // 2]
        totals = np.add.reduceat(doubled, op.edges[:-1]) | 1
        bits = self.fraction + 1  # the last one rounds
        levels = _log2(totals, bits) + (2 * exponents - 1 - op.floor << bits) + 1 >> 1
        return np.clip(levels, *self.target.limits).reshape(op.bands, len(x), -1).swapaxes(0, 1)


def _hartley(frames: Array, cosines: Array) -> tuple[Array, Array]:
    """Of each column, with the power of two that it was divided by."""
    size, count = frames.shape
    x, exponents = frames.reshape(size, 1, count), np.zeros(count, np.int32)
    while len(x) > 1:  # the transforms of that many interleaved parts
        peaks = np.bitwise_or.reduce(x ^ x >> 31, (0, 1))
        shifts = np.minimum(peaks >> _SAFE_BITS, 2)
        angles = np.arange(x.shape[1])[:, None] * len(x) // 2
        even, odd = np.split(x, 2)
        even = (even << _UNIT_BITS) + (1 << _UNIT_BITS - 1 + shifts)
        turned = odd * cosines[angles] + np.roll(odd[:, ::-1], 1, 1) * cosines[angles - size // 4]
        x = np.concatenate([even + turned, even - turned], 1) >> _UNIT_BITS + shifts
        exponents += shifts
    return x[0], exponents


def _log2(numbers: Array, bits: int) -> Array:
    """With `bits` behind the point, each found by squaring the mantissa."""
    lengths = np.frexp(numbers)[1].astype(np.int64)
    mantissas, logs = numbers << _MANTISSA_BITS >> lengths, lengths - 1
    for _ in range(bits):
        mantissas = mantissas * mantissas >> _MANTISSA_BITS - 1
        carries = mantissas >> _MANTISSA_BITS
        mantissas, logs = mantissas >> carries, 2 * logs + carries
    return logs
