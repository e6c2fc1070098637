"""Ops that keep every number and change its place, and a model's further inputs and outputs."""

from dataclasses import dataclass
from math import prod
from typing import Self

import numpy as np

from bcdl.errors import require
from bcdl.graph.ops.base import Cut, Fields, Mask, Op, Shape, canonical, nonzero_rows
from bcdl.graph.weights import Array


@dataclass(frozen=True)
class Reshape(Op):
    """In row-major order."""

    target: Shape

    def shape(self, x: Shape) -> Shape:
        require(prod(x) == prod(self.target), f"shape {x} cannot become {self.target}")
        return self.target

    @classmethod
    def stored(cls, fields: Fields, op: "Reshape | None", x: Shape) -> Self:
        return cls(_target(fields, op and op.target, x))

    def apply(self, x: Array) -> Array:
        return x.reshape(len(x), *self.target)

    def cut(self, wanted: Mask, x: Shape) -> Cut:
        read = nonzero_rows(wanted.repeat(prod(self.target[1:])).reshape(x[0], -1))
        arriving = read.repeat(prod(x[1:])).reshape(len(wanted), -1)
        made = nonzero_rows(arriving)
        if (arriving.all(1) == made).all():
            return Cut(Reshape((int(made.sum()), *self.target[1:])), made, [read])
        return super().cut(wanted, x)._replace(needed=[read])


@dataclass(frozen=True)
class Permute(Op):
    """Reshapes to `split`, puts the axes in this `order`, and reshapes to `target`. So it is also
    a channel shuffle, and a pixel shuffle."""

    split: Shape
    order: tuple[int, ...]
    target: Shape

    def shape(self, x: Shape) -> Shape:
        require(sorted(self.order) == list(range(len(self.split))), "an axis is given twice")
        fits = prod(x) == prod(self.split) == prod(self.target)
        require(fits, f"shape {x} cannot become {self.split} and then {self.target}")
        return self.target

    @classmethod
    def stored(cls, fields: Fields, op: "Permute | None", x: Shape) -> Self:
        split = fields.shape(op and op.split)
        order = tuple(fields.natural("axis", op and op.order[i]) for i in range(len(split)))
        return cls(split, order, _target(fields, op and op.target, x))

    @property
    def batched_order(self) -> list[int]:
        return [0, *(axis + 1 for axis in self.order)]

    def apply(self, x: Array) -> Array:
        moved = x.reshape(len(x), *self.split).transpose(self.batched_order)
        return moved.reshape(len(x), *self.target)

    def cut(self, wanted: Mask, x: Shape) -> Cut:
        # It keeps its size, and zeros fill the channels that nothing needs.
        numbers = wanted.repeat(prod(self.target[1:])).reshape([self.split[i] for i in self.order])
        needed = nonzero_rows(numbers.transpose(np.argsort(self.order)).reshape(x[0], -1))
        return super().cut(wanted, x)._replace(needed=[needed])


def _target(fields: Fields, target: Shape | None, x: Shape) -> Shape:
    is_map = fields.flag("map", target is not None and len(target) == 3)
    leading = [fields.size(target[axis] if target else None) for axis in range(2 * is_map)]
    return (*leading, prod(x) // prod(leading))


@dataclass(frozen=True)
class Port(Op):
    """Marks an input or output after the first, in order. Callers see the shape `outside`."""

    outside: Shape

    @property
    def target(self) -> Shape:
        return canonical(self.outside)

    def shape(self, *xs: Shape) -> Shape:
        require(all(prod(x) == prod(self.outside) for x in xs), "an output has the wrong size")
        return self.target

    @classmethod
    def stored(cls, fields: Fields, op: "Port | None", *xs: Shape) -> Self:
        return cls(fields.shape(op and op.outside))

    def apply(self, x: Array) -> Array:
        return x.reshape(len(x), *self.target)

    def constants(self, *xs: Array) -> Array:
        return self.apply(*xs) if xs else np.full((1, *self.target), np.nan, np.float32)


class Input(Port):
    """It reads no value: `Program.run` hands it the caller's."""

    arity = 0


class Output(Port):
    """What it reads is also a result."""
