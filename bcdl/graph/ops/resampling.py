"""Cropping, padding and resizing: each output position reads a known place of its channel."""

from abc import abstractmethod
from dataclasses import dataclass
from math import inf
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np

from bcdl.errors import require
from bcdl.graph.ops.base import Cost, Fields, Pair, Shape, Spatial
from bcdl.graph.weights import Array

# The file stores a position in each of these lists: append only.
PadMode = Literal["constant", "reflect", "replicate", "circular"]
ResizeMode = Literal["nearest", "nearest_exact", "linear", "linear_corners"]


class Taps(NamedTuple):
    """Along one axis, output i lies `share[i]` of the way from input `low[i]` to `high[i]`.
    A `low` of -1 stands for the op's `fill`."""

    low: Array
    high: Array
    share: Array


class Resampling(Spatial):
    fill: float = 0.0

    @abstractmethod
    def places(self, axis: int, length: int) -> Array:
        """Where each output lies in the input. A fraction interpolates, and -1 is the `fill`."""

    def taps(self, axis: int, length: int) -> Taps:
        places = self.places(axis, length)
        low = np.floor(places).astype(np.int64)
        return Taps(low, np.ceil(places).astype(np.int64), (places - low).astype(np.float32))

    def passes(self, x: Shape) -> dict[int, Taps]:
        """For the axes that change."""
        axes = [(axis, x[1 + axis]) for axis in (0, 1)]
        return {
            axis: self.taps(axis, length)
            for axis, length in axes
            if not np.array_equal(self.places(axis, length), np.arange(length))
        }

    def apply(self, x: Array) -> Array:
        for axis, (low, high, share) in self.passes(x.shape[1:]).items():
            rows = x.swapaxes(0, 2 + axis)
            x = rows[low]
            x[low < 0] = self.fill
            if share.any():
                x += (rows[high] - x) * share.reshape(-1, 1, 1, 1)
            x = x.swapaxes(0, 2 + axis)
        return x

    def cost(self, x: Shape) -> Cost:
        _, height, width = self.shape(x)
        return Cost(height + width, scratch=4 * x[0] * height * x[2])


@dataclass(frozen=True)
class Crop(Resampling):
    """Keeps these rows and columns."""

    kept: tuple[range, range]

    @classmethod
    def stored(cls, fields: Fields, op: "Crop | None", x: Shape) -> Self:
        starts = fields.pair("padding", op and [kept.start for kept in op.kept], least=0)
        steps = fields.pair("stride", op and [kept.step for kept in op.kept])
        counts = fields.pair("window", op and [len(kept) for kept in op.kept])
        rows, columns = (
            range(a, a + d * n, d) for a, d, n in zip(starts, steps, counts, strict=True)
        )
        return cls((rows, columns))

    def length(self, axis: int, length: int) -> int:
        require(self.kept[axis][-1] < length, "a crop reaches past its input")
        return len(self.kept[axis])

    def places(self, axis: int, length: int) -> Array:
        return np.array(self.kept[axis])


@dataclass(frozen=True)
class Pad(Resampling):
    """As torch's pad."""

    mode: PadMode
    padding: tuple[Pair, Pair]  # (top, bottom), (left, right)
    fill: float = 0.0

    @classmethod
    def stored(cls, fields: Fields, op: "Pad | None", x: Shape) -> Self:
        mode = fields.choice("pad", get_args(PadMode), op and op.mode)
        rows, columns = (fields.pair("padding", op and op.padding[i], least=0) for i in (0, 1))
        filled = mode == "constant" and fields.flag("filled", op and op.fill != 0)
        return cls(mode, (rows, columns), *fields.floats(filled, op and [op.fill]))

    def length(self, axis: int, length: int) -> int:
        most = {"reflect": length - 1, "circular": length}.get(self.mode, inf)
        require(max(self.padding[axis]) <= most, f"{self.mode} padding is wider than its input")
        return length + sum(self.padding[axis])

    def places(self, axis: int, length: int) -> Array:
        mode: Any = {"replicate": "edge", "circular": "wrap"}.get(self.mode, self.mode)
        return np.pad(np.arange(1, length + 1), self.padding[axis], mode) - 1


@dataclass(frozen=True)
class Resize(Resampling):
    """As torch's interpolate. `pitch` is the distance in the input between two outputs, or 0
    where the sizes give it."""

    mode: ResizeMode
    size: Pair
    pitch: tuple[float, ...] = (0.0, 0.0)

    @classmethod
    def stored(cls, fields: Fields, op: "Resize | None", x: Shape) -> Self:
        mode = fields.choice("resize", get_args(ResizeMode), op and op.mode)
        size = fields.pair("window", op and op.size)
        if fields.flag("pitched", op and any(op.pitch)):
            return cls(mode, size, fields.floats(2, op and op.pitch))
        return cls(mode, size)

    def length(self, axis: int, length: int) -> int:
        require(0 <= self.pitch[axis] <= length, "a resize reaches past its input")
        return self.size[axis]

    def places(self, axis: int, length: int) -> Array:
        size = self.size[axis]
        outputs, pitch = np.arange(size), self.pitch[axis] or length / size
        if self.mode == "linear_corners":
            places = outputs * (length - 1) / max(size - 1, 1)
        elif self.mode == "linear":
            places = (outputs + 0.5) * pitch - 0.5
        else:  # in float32, so that a tie falls as it does in torch
            centres = outputs + 0.5 * (self.mode == "nearest_exact")
            places = np.floor(centres.astype(np.float32) * np.float32(pitch))
        return places.clip(0, length - 1)
