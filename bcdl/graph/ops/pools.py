"""Maxima and averages over windows of each channel."""

from abc import abstractmethod
from dataclasses import dataclass
from math import prod
from typing import Literal, Self, get_args

import numpy as np

from bcdl.errors import require
from bcdl.graph.ops.base import Cost, Fields, Pair, Shape, Spatial
from bcdl.graph.weights import Array

PoolKind = Literal["max", "average"]


@dataclass(frozen=True)
class Pooling(Spatial):
    kind: PoolKind

    @abstractmethod
    def windows(self, axis: int, length: int) -> Array:
        """A row of start, stop and divisor for each output along the height (0) or the width (1).
        An average divides by the product of both axes' divisors."""

    def apply(self, x: Array) -> Array:
        for axis, length in enumerate(x.shape[2:]):
            windows = self.windows(axis, length)
            if len(windows) == length and (windows[:, 2] == 1).all():
                continue  # a sum over channels has too many positions on this axis to loop over
            # With the pooled axis outermost, each window is a reduction over whole slabs.
            x = np.ascontiguousarray(np.moveaxis(x, 2 + axis, 0))
            pooled = [
                x[start:stop].max(0) if self.kind == "max" else x[start:stop].sum(0) / divisor
                for start, stop, divisor in windows.tolist()
            ]
            x = np.moveaxis(np.stack(pooled), 0, 2 + axis)
        return x

    def cost(self, x: Shape) -> Cost:
        _, height, width = self.shape(x)
        return Cost(height + width, scratch=prod(x) + 2 * x[0] * height * x[2])


@dataclass(frozen=True)
class Pool(Pooling):
    """As torch's max_pool2d and avg_pool2d."""

    kernel: Pair
    stride: Pair
    padding: Pair = (0, 0)
    ceil_mode: bool = False
    count_padding: bool = False

    @classmethod
    def stored(cls, fields: Fields, op: "Pool | None", x: Shape) -> Self:
        return cls(
            fields.choice("pool", get_args(PoolKind), op and op.kind),
            fields.pair("window", op and op.kernel),
            fields.pair("window", op and op.stride),
            fields.pair("padding", op and op.padding, least=0),
            fields.flag("pool option", op and op.ceil_mode),
            fields.flag("pool option", op and op.count_padding),
        )

    def cost(self, x: Shape) -> Cost:
        channels, rows, columns = self.shape(x)
        height, width = map(min, self.kernel, x[1:])
        return super().cost(x)._replace(reads=channels * rows * (height * x[2] + width * columns))

    def windows(self, axis: int, length: int) -> Array:
        first = np.arange(self.length(axis, length)) * self.stride[axis] - self.padding[axis]
        last = np.minimum(first + self.kernel[axis], length + self.padding[axis])
        start, stop = first.clip(0), last.clip(max=length)
        return np.c_[start, stop, last - first if self.count_padding else stop - start]

    def length(self, axis: int, length: int) -> int:
        stride, padding = self.stride[axis], self.padding[axis]
        require(2 * padding <= self.kernel[axis], "pooling pads by more than half its kernel")
        room = length + 2 * padding - self.kernel[axis]
        if not self.ceil_mode:
            return room // stride + 1
        # The last window may hang over the edge, but must start inside the input.
        return min(-(-room // stride), (length + padding - 1) // stride) + 1


@dataclass(frozen=True)
class AdaptivePool(Pooling):
    """As torch's adaptive pooling, for sizes that do not divide the input's."""

    size: Pair

    def length(self, axis: int, length: int) -> int:
        return self.size[axis]

    @classmethod
    def stored(cls, fields: Fields, op: "AdaptivePool | None", x: Shape) -> Self:
        kind = fields.choice("pool", get_args(PoolKind), op and op.kind)
        return cls(kind, fields.pair("window", op and op.size))

    def windows(self, axis: int, length: int) -> Array:
        edges = np.arange(self.size[axis] + 1) * length
        start, stop = edges[:-1] // self.size[axis], -(-edges[1:] // self.size[axis])
        return np.c_[start, stop, stop - start]
