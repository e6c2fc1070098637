"""Arithmetic on two values. Each cell of a source serves `repeats` of the target's."""

from dataclasses import dataclass, replace
from math import inf, prod

import numpy as np

from bcdl.export.integer.cells import TooFine, Unsupported, View
from bcdl.export.integer.fixed import LIMIT, Rescale
from bcdl.export.integer.layer import Draft
from bcdl.export.integer.steps import Cellwise, Step
from bcdl.graph import ops
from bcdl.graph.weights import Array


@dataclass(frozen=True, eq=False)
class Sum(Cellwise):
    repeats: tuple[int, ...]
    low: int
    high: int
    gains: tuple[int, ...]
    offset: int
    shift: int

    def apply(self, *xs: Array) -> Array:
        a, b = (x.repeat(n, 1) * g for x, n, g in zip(xs, self.repeats, self.gains, strict=True))
        return np.clip((a + b + self.offset) >> self.shift, self.low, self.high)


@dataclass(frozen=True, eq=False)
class Product(Cellwise):
    """Of `cell * spacing - zero`, for each source."""

    repeats: tuple[int, ...]
    low: int
    high: int
    lines: tuple[tuple[int, int], ...]  # those spacings and zeros
    rescale: Rescale

    def apply(self, *xs: Array) -> Array:
        sides = zip(xs, self.repeats, self.lines, strict=True)
        a, b = (x.repeat(n, 1) * spacing - zero for x, n, (spacing, zero) in sides)
        return np.clip(self.rescale.apply((a * b)[:, None, None]), self.low, self.high)


@dataclass(frozen=True, eq=False)
class PairDraft:
    """`op(a, b)` in real numbers, which a clamp may still join. A layer that is still a draft
    adds the other value as it writes, so that its own result is never stored."""

    op: ops.Op
    a: View | Draft
    b: View | Draft
    low: float = -inf
    high: float = inf

    def step(self, y: View) -> Step:
        a, b, sign = self.a, self.b, -1 if isinstance(self.op, ops.Subtract) else 1
        if isinstance(b, Draft):
            a, b, sign = b.scaled(ops.Affine(np.array([sign]), np.zeros(1))), a, 1
        assert isinstance(b, View)
        if isinstance(a, Draft):
            addend = replace(b, scale=sign * b.scale)
            return replace(a, low=self.low, high=self.high).step(y, addend=addend)
        shape = y.places.shape
        for x in (a, b):
            if x.places.shape not in (shape, (shape[0], 1, 1), (1,) * len(shape)):
                raise Unsupported(f"on the shapes {a.places.shape} and {b.places.shape}")
        repeats = tuple(y.buffer.size // x.buffer.size for x in (a, b))
        common = (a.buffer, b.buffer), y.buffer, 0, repeats, y.cell(self.low), y.cell(self.high)
        if isinstance(self.op, ops.Multiply):
            return Product(*common, *_multiplying(a, b, y))
        return Sum(*common, *_adding(a, replace(b, scale=sign * b.scale), y))


def _adding(a: View, b: View, y: View) -> tuple[tuple[int, ...], int, int]:
    factors = np.array([a.scale, b.scale]) / y.scale
    term = y.zero + 0.5 - factors @ [a.zero, b.zero]
    largest = np.array([x.buffer.limits[1] + 1 for x in (a, b)])
    for shift in range(30, -1, -1):
        gains, offset = np.rint(factors * 2**shift), round(term * 2**shift)
        if np.abs(gains) @ largest + abs(offset) <= LIMIT:
            return tuple(map(int, gains)), offset, shift
    raise TooFine


def _multiplying(a: View, b: View, y: View) -> tuple[tuple[tuple[int, int], ...], Rescale]:
    lines = a.centring, b.centring
    bound = prod(x.largest(*x.centring) for x in (a, b))
    if bound > LIMIT:
        raise Unsupported("on two values of 16 bits that have both been shifted")
    factor = a.scale * b.scale / y.scale / prod(spacing for spacing, _ in lines)
    numbers = np.array([bound]), np.array([factor]), np.zeros(1)
    return lines, Rescale.of(*numbers, 0, y.zero, y.buffer.limits[1])
