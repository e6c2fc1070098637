"""What the integer C does, step by step. Each `apply` gives the same bits as the step's C."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from math import isqrt, prod, sqrt
from typing import Any

import numpy as np

from bcdl.export.integer.cells import BYTE, Unsupported, View
from bcdl.export.memory import Buffer
from bcdl.graph import ops
from bcdl.graph.weights import Array, along_channels

_TABLE_BITS = 8  # a table has 2^8 intervals
_NORM_BITS = 28  # a norm's gain is a number of this many bits, divided by the deviation
_LONGEST_NORM = 1 << 15  # values whose sum fits 32 bits


@dataclass(frozen=True, eq=False)
class Step(ABC):
    """Reads `sources`, and writes `target` from its cell `at`."""

    sources: tuple[Buffer, ...]
    target: Buffer
    at: int

    @property
    def work(self) -> int:
        """The fewest bytes of scratch that it needs beside those."""
        return 0

    @property
    def starts(self) -> tuple[int, ...]:
        """The cell of each source that C is pointed to."""
        return (0,) * len(self.sources)

    @property
    def overwrites(self) -> tuple[Buffer, ...]:
        """The sources that could be its target too, if they have that one's size."""
        return ()

    def places(self, count: int) -> Array:
        """Of the `count` cells that it writes."""
        return self.at + np.arange(count)

    @abstractmethod
    def apply(self, *xs: Any, **_: Any) -> Array:
        """From a batch of each source's cells, as int64."""


class Cellwise(Step):
    """It is done with a cell of its sources once it writes the same cell of its target."""

    @property
    def overwrites(self) -> tuple[Buffer, ...]:
        return self.sources


@dataclass(frozen=True, eq=False)
class Lookup(Cellwise):
    """Any activation: a table for bytes, and for 16 bits a line between its entries."""

    table: Array

    @classmethod
    def of(cls, op: ops.Activation, x: View, y: View) -> "Lookup":
        low, high = x.buffer.limits
        step = (high - low + 1) >> _TABLE_BITS
        cells = np.arange(low, high + step, step)
        table = [y.cell(real) for real in op.apply((cells - x.zero) * x.scale)]
        return cls((x.buffer,), y.buffer, 0, np.array(table, y.buffer.kind))

    def apply(self, x: Array) -> Array:
        table = self.table.astype(np.int64)
        if self.sources[0].kind == BYTE:
            return table[x]
        entry, share = np.divmod(x - self.sources[0].limits[0], 1 << _TABLE_BITS)
        return table[entry] + ((table[entry + 1] - table[entry]) * share >> _TABLE_BITS)


@dataclass(frozen=True, eq=False)
class Resample(Step):
    """Resizing and padding. An output's place on an axis has 8 bits behind the point."""

    shape: ops.Shape  # of its input
    rows: Array
    columns: Array  # a negative place is `fill`
    fill: int

    @classmethod
    def of(cls, op: ops.Resampling, x: View) -> tuple["Resample", View]:
        """Its outputs keep the scale of its inputs."""
        if not abs((x.cell(op.fill) - x.zero) * x.scale - op.fill) <= x.scale:
            raise Unsupported("where it fills with a value outside its input's range")
        shape, sides = op.shape(x.places.shape), enumerate(x.places.shape[1:])
        rows, columns = (np.rint(op.places(*side) * 256).astype(np.int32) for side in sides)
        buffer = Buffer(prod(shape), x.buffer.kind)
        y = replace(x, buffer=buffer, places=np.arange(buffer.size).reshape(shape))
        return cls((x.buffer,), buffer, 0, x.places.shape, rows, columns, x.cell(op.fill)), y

    @property
    def blends(self) -> bool:
        return bool((np.r_[self.rows, self.columns] & 255).any())

    def apply(self, x: Array) -> Array:
        x = x.reshape(-1, *self.shape)
        for axis, places in ((3, self.columns), (2, self.rows)):
            low, high = (x.take((places + n) >> 8, axis) for n in (0, 255))
            x = low + ((high - low) * along_channels(places & 255, 4 - axis) + 128 >> 8)
        return np.where((self.rows[:, None] < 0) | (self.columns < 0), self.fill, x)


@dataclass(frozen=True, eq=False)
class Norm(Cellwise):
    """Standardises each run of `count` cells, once they are spread over 0 to 65535."""

    count: int
    spread: int
    eps: int  # added to the sum of squares
    numerator: int
    shift: int
    zero: int

    @classmethod
    def of(cls, count: int, eps: float, x: View, y: View) -> "Norm":
        if count > _LONGEST_NORM:
            raise Unsupported(f"over more than {_LONGEST_NORM:,} values")
        spread = 256 if x.buffer.kind == BYTE else 1
        floor = int(np.clip(round(count * eps * (spread / x.scale) ** 2), 1, 2**62))
        gain = sqrt(count) / y.scale
        shift = int(np.clip(_NORM_BITS - np.ceil(np.log2(gain)), 1, _NORM_BITS))
        numerator = min(round(gain * 2**shift), 1 << _NORM_BITS)
        return cls((x.buffer,), y.buffer, 0, count, spread, floor, numerator, shift, int(y.zero))

    def apply(self, x: Array) -> Array:
        runs = (x.reshape(-1, self.count) - self.sources[0].limits[0]) * self.spread
        runs -= (runs.sum(1, keepdims=True) + self.count // 2) // self.count
        for run in runs:
            total = int(run @ run) + self.eps
            halvings = max(0, (total.bit_length() - 29) // 2)
            # No value exceeds the root by more than 1, so no product exceeds twice the numerator.
            run[:] = (run >> halvings) * (self.numerator // isqrt(total >> 2 * halvings))
        return np.clip((((runs >> self.shift - 1) + 1) >> 1) + self.zero, *self.target.limits)
