"""Ops that pick, place and join whole channels."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bcdl.errors import require
from bcdl.graph.ops.base import Channelwise, Cost, Cut, Fields, Mask, Op, Shape, at_least_one
from bcdl.graph.weights import Array


@dataclass(frozen=True, eq=False)
class Take(Op):
    """Keeps the channels where `mask` is set."""

    mask: Mask

    def shape(self, x: Shape) -> Shape:
        require(len(self.mask) == x[0], f"a mask of {len(self.mask)} does not fit shape {x}")
        return (int(self.mask.sum()), *x[1:])

    @classmethod
    def stored(cls, fields: Fields, op: "Take | None", x: Shape) -> Self:
        return cls(fields.mask(op and op.mask))

    def apply(self, x: Array) -> Array:
        return x[:, self.mask]

    def cut(self, wanted: Mask, x: Shape) -> Cut:
        read = np.zeros_like(self.mask)
        read[self.mask] = wanted
        return Cut(None, wanted, [read])

    def cost(self, x: Shape) -> Cost:
        return Cost(entries=len(self.mask))


@dataclass(frozen=True, eq=False)
class Spread(Op):
    """Places the channels where `mask` is set, with zeros between: the reverse of `Take`."""

    mask: Mask

    def shape(self, x: Shape) -> Shape:
        require(self.mask.sum() == x[0], f"{self.mask.sum()} places do not fit shape {x}")
        return (len(self.mask), *x[1:])

    @classmethod
    def stored(cls, fields: Fields, op: "Spread | None", x: Shape) -> Self:
        return cls(fields.mask(op and op.mask, fields.size(op and len(op.mask))))

    def apply(self, x: Array) -> Array:
        spread = np.zeros((len(x), len(self.mask), *x.shape[2:]), x.dtype)
        spread[:, self.mask] = x
        return spread

    def cut(self, wanted: Mask, x: Shape) -> Cut:
        made = wanted | at_least_one(wanted & self.mask, self.mask)
        return Cut(Spread(self.mask[made]), made, [made[self.mask]])

    def cost(self, x: Shape) -> Cost:
        return Cost(entries=len(self.mask))


@dataclass(frozen=True)
class Concat(Op):
    """Along the channels."""

    arity = None

    def shape(self, *xs: Shape) -> Shape:
        return _joined(xs, 0)

    def apply(self, *xs: Array) -> Array:
        return np.concatenate(xs, 1)

    def cut(self, wanted: Mask, *xs: Shape) -> Cut:
        read = np.split(wanted, np.cumsum([x[0] for x in xs])[:-1])
        return Cut(self if sum(map(np.any, read)) > 1 else None, wanted, read)


@dataclass(frozen=True)
class Join(Channelwise):
    """Concatenates maps along their height (0) or width (1)."""

    axis: int
    arity = None

    def shape(self, *xs: Shape) -> Shape:
        return _joined(xs, 1 + self.axis)

    @classmethod
    def stored(cls, fields: Fields, op: "Join | None", *xs: Shape) -> Self:
        return cls(fields.choice("axis", (0, 1), op and op.axis))

    def apply(self, *xs: Array) -> Array:
        return np.concatenate(xs, 2 + self.axis)


def _joined(xs: tuple[Shape, ...], axis: int) -> Shape:
    others = {(x[:axis], x[axis + 1 :]) for x in xs}
    fits = len(others) == 1 and all(axis < len(x) for x in xs)
    require(fits, f"shapes {xs} cannot be concatenated")
    ((before, after),) = others
    return (*before, sum(x[axis] for x in xs), *after)
