"""Where integer activations lie, and which real numbers they stand for."""

from dataclasses import dataclass
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from bcdl.export.memory import Buffer
from bcdl.graph.ops import Shape
from bcdl.graph.program import Range
from bcdl.graph.weights import Array

BYTE, SHORT, WORD = np.dtype(np.uint8), np.dtype(np.int16), np.dtype(np.int32)
NOWHERE = -1  # the place of a value that is always 0
_HEADROOM = 2  # 16 bits can spare one, for values beyond those that were measured


class Unsupported(Exception):
    """The op at hand has no integer form. The message says in which case, if not in all."""


class TooFine(Unsupported):
    def __init__(self) -> None:
        super().__init__("where its outputs are so much smaller than they could be")


class Grid(NamedTuple):
    """Cell (c, y, x) lies at `start` plus each index times its pitch."""

    start: int
    shape: Shape
    pitches: Shape

    @property
    def places(self) -> Array:
        return self.start + np.tensordot(self.pitches, np.indices(self.shape), 1)


@dataclass(frozen=True, eq=False)
class View:
    """The value `(buffer[places] - zero) * scale`. Picking and moving values changes only
    `places`, so that it takes neither time nor RAM."""

    buffer: Buffer
    places: Array
    scale: float
    zero: float = 0

    @classmethod
    def new(cls, shape: Shape, kind: np.dtype[np.integer], measured: Range) -> "View":
        buffer, places = Buffer(prod(shape), kind), np.arange(prod(shape)).reshape(shape)
        (low, high), top = measured, buffer.limits[1]
        if kind == SHORT:
            return cls(buffer, places, _HEADROOM * (max(-low, high) or 1) / top)
        scale = (high - low or 1) / top
        return cls(buffer, places, scale, round(-low / scale))

    def cell(self, real: float) -> int:
        """The one that stands nearest to `real`."""
        return round(float(np.clip(real / self.scale + self.zero, *self.buffer.limits)))

    @property
    def centring(self) -> tuple[int, int]:
        """With these, `cell * spacing - zero` is 0 for 0. Pixels have their zero at 127.5."""
        spacing = 1 if np.isclose(self.zero, round(self.zero), 0, 0.1) else 2
        return spacing, round(self.zero * spacing)

    def largest(self, spacing: int, zero: int) -> int:
        return max(abs(cell * spacing - zero) for cell in self.buffer.limits)

    @property
    def is_whole(self) -> bool:
        """Whether it is its buffer, in order."""
        return np.array_equal(self.places.ravel(), np.arange(self.buffer.size))

    def grid(self) -> tuple[Grid, Array]:
        """Evenly spaced channels among which its own lie, and which of them each one is."""
        places = self.places if self.places.ndim == 3 else self.places[:, None, None]
        present = (places != NOWHERE).any((1, 2))
        plane = places[present.argmax()] - places[present.argmax(), 0, 0]
        starts = places[present, 0, 0] if present.any() else np.zeros(1, int)
        start = int(starts.min())
        pitch = gcd(*(starts - start).tolist()) or 1
        shape = (int(starts.max() - start) // pitch + 1, *plane.shape)
        down, across = int(plane[:2, 0][-1]), int(plane[0, :2][-1])
        grid = Grid(start, shape, (pitch, down, across))
        channels = np.where(present, (places[:, 0, 0] - start) // pitch, NOWHERE)
        if min(down, across) < 0 or (grid.places[channels[present]] != places[present]).any():
            raise Unsupported("on a map whose values are unevenly spaced")
        return grid, channels
