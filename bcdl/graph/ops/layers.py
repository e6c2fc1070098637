"""The ops that hold weights."""

from dataclasses import dataclass, field, replace
from math import prod
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bcdl.errors import require
from bcdl.graph.ops.base import Cost, Cut, Fields, Mask, Op, Pair, Shape, at_least_one, nonzero_rows
from bcdl.graph.weights import Array, Weights, along_channels


class Origin(NamedTuple):
    """The module that a layer came from, and which rows and columns of its weight remain."""

    name: str
    rows: Array
    columns: Array


@dataclass(frozen=True, eq=False)
class Layer(Op):
    """Files do not store `origin`."""

    weights: Weights
    origin: Origin | None = field(default=None, kw_only=True)

    @property
    def padded(self) -> bool:
        return False

    def by_row(self, by_channel: Array) -> Array:
        """Something for each channel of the input, as each row of the weights meets it."""
        rows, columns = self.weights.values.shape[:2]
        groups = by_channel.reshape(-1, columns)
        return groups.repeat(rows // len(groups), 0)

    def absorbing(self, x: Array) -> Self:
        """Moves the channels that `x` shows to be constant into the bias. Next to zero padding
        only 0 is constant."""
        old, channels = self.weights, x.reshape(x.shape[1], -1)
        constant = (channels == (0 if self.padded else channels[:, :1])).all(1)
        if not constant.any():
            return self
        levels = self.by_row(np.where(constant, channels[:, 0], 0))
        bias = old.bias + (old.real.reshape(*levels.shape, -1).sum(2) * levels).sum(1)
        values = old.values.copy()
        values[self.by_row(constant)] = 0
        return replace(self, weights=replace(old, values=values, bias=bias.astype(old.bias.dtype)))

    def constants(self, x: Array) -> Array:
        shape = self.shape(x.shape[1:])
        levels = np.where(nonzero_rows(self.weights.values), np.nan, self.weights.bias)
        return np.broadcast_to(along_channels(levels, len(shape)), (1, *shape))

    def cut(self, wanted: Mask, x: Shape) -> Cut:
        # The groups that stay must keep the same rows, and the same columns.
        old = self.weights
        grid = wanted.reshape(x[0] // old.values.shape[1], -1)
        groups = np.asarray(grid.any(1))
        rows = np.outer(groups, grid.any(0)).ravel()
        values = old.values[rows]
        used = np.asarray(values.any((0, *range(2, values.ndim))))
        columns = at_least_one(used, np.ones_like(used))
        step = old.step if len(old.step) == 1 else old.step[rows]
        weights = replace(old, values=values[:, columns], step=step, bias=old.bias[rows])
        origin = self.origin and self.origin._replace(
            rows=self.origin.rows[rows], columns=self.origin.columns[columns]
        )
        op = replace(self, weights=weights, origin=origin)
        if isinstance(op, Conv):
            op = replace(op, groups=int(groups.sum()))
        return Cut(op, rows, [np.outer(groups, columns).ravel()])


@dataclass(frozen=True, eq=False)
class Dense(Layer):
    """`weights.values` is (outputs, inputs)."""

    def shape(self, x: Shape) -> Shape:
        outputs, inputs = self.weights.values.shape
        require(x == (inputs,), f"a dense layer of {inputs} inputs cannot read shape {x}")
        return (outputs,)

    @classmethod
    def stored(cls, fields: Fields, op: "Dense | None", x: Shape) -> Self:
        return cls(fields.weights(fields.size(op and len(op.weights.values)), x[0]))

    def apply(self, x: Array) -> Array:
        return x @ self.weights.real.T + self.weights.bias

    def cost(self, x: Shape) -> Cost:
        return Cost(entries=len(self.weights.values))


@dataclass(frozen=True, eq=False)
class Conv(Layer):
    """`weights.values` is (outputs, inputs / groups, height, width). Pads with zeros."""

    stride: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))  # (top, bottom), (left, right)
    dilation: Pair = (1, 1)
    groups: int = 1

    @property
    def padded(self) -> bool:
        return any(map(any, self.padding))

    @property
    def kernel(self) -> Shape:
        return self.weights.values.shape[2:]

    @property
    def span(self) -> Shape:
        """The height and width that the dilated kernel covers."""
        return tuple((k - 1) * d + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def shape(self, x: Shape) -> Shape:
        outputs, inputs = self.weights.values.shape[:2]
        fits = len(x) == 3 and x[0] == inputs * self.groups and outputs % self.groups == 0
        require(fits, f"a convolution of {inputs * self.groups} channels cannot read shape {x}")
        axes = zip(x[1:], self.padding, self.span, self.stride, strict=True)
        return (outputs, *((n + sum(pad) - span) // step + 1 for n, pad, span, step in axes))

    @classmethod
    def stored(cls, fields: Fields, op: "Conv | None", x: Shape) -> Self:
        outputs = fields.size(op and len(op.weights.values))
        kernel = fields.pair("kernel", op and op.kernel)
        stride = fields.pair("stride", op and op.stride)
        rows, columns = (fields.pair("padding", op and op.padding[i], least=0) for i in (0, 1))
        dilation = fields.pair("dilation", op and op.dilation)
        groups = fields.natural("groups", op and op.groups - 1) + 1
        weights = fields.weights(outputs, x[0] // groups, *kernel)
        return cls(weights, stride, (rows, columns), dilation, groups)

    def apply(self, x: Array) -> Array:
        shape, (down, right) = self.shape(x.shape[1:]), self.stride
        patches = sliding_window_view(np.pad(x, ((0, 0), (0, 0), *self.padding)), self.span, (2, 3))
        patches = patches[..., ::down, ::right, :: self.dilation[0], :: self.dilation[1]]
        columns = patches.transpose(0, 1, 4, 5, 2, 3).reshape(
            len(x), self.groups, -1, prod(shape[1:])
        )
        filters = self.weights.real.reshape(self.groups, shape[0] // self.groups, -1)
        return (filters @ columns).reshape(len(x), *shape) + along_channels(self.weights.bias, 3)

    def cost(self, x: Shape) -> Cost:
        outputs, height, width = self.shape(x)
        padded = prod(n + sum(pad) for n, pad in zip(x[1:], self.padding, strict=True))
        return Cost(outputs, scratch=x[0] * (padded + prod(self.kernel) * height * width))
