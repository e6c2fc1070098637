"""The front end of a model that listens."""

from dataclasses import astuple, dataclass
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bcdl.errors import require
from bcdl.graph.ops.base import Cost, Fields, Op, Shape
from bcdl.graph.weights import Array

FRAMES = tuple(1 << bits for bits in range(4, 13))
_FLOORS = range(64)
_MEL_CORNER = 700  # Hz; the mel scale is linear below it, and logarithmic above


@dataclass(frozen=True)
class LogMel(Op):
    """From a row of samples to (bands, 1, frames): log2 of each band's power, above a floor.

    Frames are whole and stand alone, and bands are runs of bins with no weights. So fixed-point
    code needs one frame in memory, and no tables but `edges` and a cosine.
    """

    rate: int  # samples a second
    frame: int
    hop: int
    bands: int
    floor: int  # log2 of the power that gives 0

    def shape(self, x: Shape) -> Shape:
        fits = len(x) == 1 and x[0] >= self.frame
        require(fits, f"frames of {self.frame} samples do not fit shape {x}")
        known = self.frame in FRAMES and self.bands < self.frame // 2 and min(astuple(self)[:4]) > 0
        require(known and self.floor in _FLOORS, f"there is no front end {self}")
        return (self.bands, 1, (x[0] - self.frame) // self.hop + 1)

    @classmethod
    def stored(cls, fields: Fields, op: "LogMel | None", x: Shape) -> Self:
        return cls(
            fields.size(op and op.rate),
            fields.choice("frame", FRAMES, op and op.frame),
            fields.size(op and op.hop),
            fields.size(op and op.bands),
            fields.choice("floor", _FLOORS, op and op.floor),
        )

    @property
    def window(self) -> Array:
        """Hann's, in the periodic form, which is made of the transform's own cosines."""
        return np.hanning(self.frame + 1)[:-1].astype(np.float32)

    @property
    def edges(self) -> Array:
        """Band b sums the bins from `edges[b]` up to `edges[b + 1]`, and has at least one."""
        corner, numbers = _MEL_CORNER * self.frame / self.rate, np.arange(self.bands + 1)
        bins = np.geomspace(corner + 1, corner + self.frame // 2, self.bands + 1) - corner
        return np.maximum.accumulate(np.floor(bins + 0.5).astype(int) - numbers) + numbers

    @property
    def members(self) -> Array:
        """For each bin and band, 1 if the bin lies in the band, and else 0."""
        bins, edges = np.arange(self.frame // 2 + 1)[:, None], self.edges
        return ((edges[:-1] <= bins) & (bins < edges[1:])).astype(np.float32)

    def apply(self, x: Array) -> Array:
        frames = sliding_window_view(x, self.frame, 1)[:, :: self.hop]
        bins = np.fft.rfft(frames * self.window)[..., :-1]
        power = np.add.reduceat(bins.real**2 + bins.imag**2, self.edges[:-1], 2)
        levels = np.log2(np.maximum(power * 2.0**-self.floor, 1))
        return levels.swapaxes(1, 2)[:, :, None].astype(x.dtype, order="C")

    def cost(self, x: Shape) -> Cost:
        framed = self.shape(x)[2] * self.frame
        # The other back ends hold `members`, and older numpy transforms in float64.
        scratch = 8 * framed + self.frame * self.bands
        return Cost(self.frame + self.bands, scratch, framed * self.frame.bit_length())
