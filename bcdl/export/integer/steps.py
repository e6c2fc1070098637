"""What the integer C does, step by step. Each `apply` gives the same bits as the step's C."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from math import inf, isqrt, sqrt
from typing import Any

import numpy as np

from bcdl.export.integer.cells import BYTE, TooFine, Unsupported, View
from bcdl.export.integer.fixed import LIMIT
from bcdl.export.memory import Buffer
from bcdl.graph import ops
from bcdl.graph.weights import Array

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

    @abstractmethod
    def apply(self, *xs: Any, **_: Any) -> Array:
        """From a batch of each source's cells, as int64."""


@dataclass(frozen=True, eq=False)
class Lookup(Step):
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
class Sum(Step):
    """A weighted sum of two values. Each cell of a source serves `repeats` of the target's."""

    gains: tuple[int, ...]
    repeats: tuple[int, ...]
    offset: int
    shift: int
    low: int
    high: int

    def apply(self, *xs: Array) -> Array:
        a, b = (x.repeat(n, 1) * g for x, n, g in zip(xs, self.repeats, self.gains, strict=True))
        return np.clip((a + b + self.offset) >> self.shift, self.low, self.high)


@dataclass(frozen=True, eq=False)
class SumDraft:
    """`a + sign * b` in real numbers, which a clamp may still join."""

    sign: int
    a: View
    b: View
    low: float = -inf
    high: float = inf

    def step(self, y: View) -> Sum:
        a, b, shape = self.a, self.b, y.places.shape
        for x in (a, b):
            if x.places.shape not in (shape, (shape[0], 1, 1), (1,) * len(shape)):
                raise Unsupported(f"on the shapes {a.places.shape} and {b.places.shape}")
        factors = np.array([a.scale, self.sign * b.scale]) / y.scale
        term = y.zero + 0.5 - factors @ [a.zero, b.zero]
        largest = np.array([x.buffer.limits[1] + 1 for x in (a, b)])
        sources = a.buffer, b.buffer
        for shift in range(30, -1, -1):
            gains, offset = np.rint(factors * 2**shift), round(term * 2**shift)
            if np.abs(gains) @ largest + abs(offset) <= LIMIT:
                repeats = tuple(y.buffer.size // x.buffer.size for x in (a, b))
                numbers = tuple(map(int, gains)), repeats, offset, shift
                return Sum(sources, y.buffer, 0, *numbers, y.cell(self.low), y.cell(self.high))
        raise TooFine


@dataclass(frozen=True, eq=False)
class Norm(Step):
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
