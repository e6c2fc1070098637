"""Ops in which a channel depends on other channels' values. A norm's weight and bias are an
`Affine` after it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bcdl.errors import require
from bcdl.graph.ops.base import Cut, Fields, Mask, Op, Shape, nonzero_rows
from bcdl.graph.weights import Array


@dataclass(frozen=True)
class Softmax(Op):
    """Over the channels, at each position."""

    log: bool

    @classmethod
    def stored(cls, fields: Fields, op: "Softmax | None", x: Shape) -> Self:
        return cls(fields.flag("log", op and op.log))

    def apply(self, x: Array) -> Array:
        x = x - x.max(1, keepdims=True)
        x = x - np.log(np.exp(x).sum(1, keepdims=True))
        return x if self.log else np.exp(x)


@dataclass(frozen=True)
class LayerNorm(Op):
    """Over the channels, at each position."""

    eps: float

    @classmethod
    def stored(cls, fields: Fields, op: "LayerNorm | None", x: Shape) -> Self:
        return cls(*fields.floats(1, op and [op.eps]))

    def apply(self, x: Array) -> Array:
        return _standardised(x, 1, self.eps)


@dataclass(frozen=True)
class GroupNorm(Op):
    """Over each run of `width` channels, with all their positions. InstanceNorm has width 1."""

    width: int
    eps: float

    def shape(self, x: Shape) -> Shape:
        require(x[0] % self.width == 0, f"groups of {self.width} channels do not fit shape {x}")
        return x

    @classmethod
    def stored(cls, fields: Fields, op: "GroupNorm | None", x: Shape) -> Self:
        return cls(fields.size(op and op.width), *fields.floats(1, op and [op.eps]))

    def apply(self, x: Array) -> Array:
        groups = x.reshape(len(x), x.shape[1] // self.width, -1)
        return _standardised(groups, 2, self.eps).reshape(x.shape)

    def cut(self, wanted: Mask, x: Shape) -> Cut:
        whole = nonzero_rows(wanted.reshape(-1, self.width)).repeat(self.width)
        return Cut(self, whole, [whole])


def _standardised(x: Array, axis: int, eps: float) -> Array:
    x = x - x.mean(axis, keepdims=True)
    return x / np.sqrt(np.square(x).mean(axis, keepdims=True) + eps)
