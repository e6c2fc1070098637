"""The ops of a program.

Shapes leave out the batch, and are (features,) or (channels, height, width): a 1-D signal has
height 1. Either way the first axis is called the channels. Each op's `shape` checks its inputs.
"""

from dataclasses import dataclass
from math import prod
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bcdl.errors import require
from bcdl.graph.weights import Array, Weights

Mask = NDArray[np.bool_]
Shape = tuple[int, ...]
Pair = tuple[int, int]
PoolKind = Literal["max", "average"]
# The file stores a position in this list: append only.
ActivationKind = Literal[
    "relu",
    "clip",
    "leaky_relu",
    "elu",
    "selu",
    "sigmoid",
    "tanh",
    "silu",
    "gelu",
    "gelu_tanh",
    "hardsigmoid",
    "hardswish",
    "softplus",
    "mish",
]


class Origin(NamedTuple):
    """The module that a layer came from, and which rows and columns of its weight remain."""

    name: str
    rows: Array
    columns: Array


@dataclass(frozen=True, eq=False)
class Dense:
    """`weights.values` is (outputs, inputs). Files do not store `origin`."""

    weights: Weights
    origin: Origin | None = None

    def shape(self, x: Shape) -> Shape:
        outputs, inputs = self.weights.values.shape
        require(x == (inputs,), f"a dense layer of {inputs} inputs cannot read shape {x}")
        return (outputs,)


@dataclass(frozen=True, eq=False)
class Conv:
    """`weights.values` is (outputs, inputs / groups, height, width). Pads with zeros."""

    weights: Weights
    stride: Pair = (1, 1)
    padding: tuple[Pair, Pair] = ((0, 0), (0, 0))  # (top, bottom), (left, right)
    dilation: Pair = (1, 1)
    groups: int = 1
    origin: Origin | None = None

    @property
    def padded(self) -> bool:
        return any(map(any, self.padding))

    @property
    def span(self) -> Shape:
        """The height and width that the dilated kernel covers."""
        kernel = self.weights.values.shape[2:]
        return tuple((k - 1) * d + 1 for k, d in zip(kernel, self.dilation, strict=True))

    def shape(self, x: Shape) -> Shape:
        outputs, inputs = self.weights.values.shape[:2]
        fits = len(x) == 3 and x[0] == inputs * self.groups and outputs % self.groups == 0
        require(fits, f"a convolution of {inputs * self.groups} channels cannot read shape {x}")
        axes = zip(x[1:], self.padding, self.span, self.stride, strict=True)
        return (outputs, *((n + sum(pad) - span) // step + 1 for n, pad, span, step in axes))


class Window(NamedTuple):
    """The input positions, along one axis, of one pooled output. An average divides by the
    product of both axes' `divisor`."""

    start: int
    stop: int
    divisor: int


@dataclass(frozen=True)
class Pool:
    """As torch's max_pool2d and avg_pool2d."""

    kind: PoolKind
    kernel: Pair
    stride: Pair
    padding: Pair = (0, 0)
    ceil_mode: bool = False
    count_padding: bool = False

    def shape(self, x: Shape) -> Shape:
        require(len(x) == 3, f"pooling cannot read shape {x}")
        overlaps = all(2 * p <= k for p, k in zip(self.padding, self.kernel, strict=True))
        require(overlaps, "pooling pads by more than half its kernel")
        return (x[0], self._count(0, x[1]), self._count(1, x[2]))

    def windows(self, axis: int, length: int) -> list[Window]:
        kernel, stride, padding = self.kernel[axis], self.stride[axis], self.padding[axis]
        windows = []
        for index in range(self._count(axis, length)):
            first = index * stride - padding
            last = min(first + kernel, length + padding)
            start, stop = max(first, 0), min(last, length)
            windows.append(
                Window(start, stop, last - first if self.count_padding else stop - start)
            )
        return windows

    def _count(self, axis: int, length: int) -> int:
        stride, padding = self.stride[axis], self.padding[axis]
        room = length + 2 * padding - self.kernel[axis]
        if not self.ceil_mode:
            return room // stride + 1
        # The last window may hang over the edge, but must start inside the input.
        return min(-(-room // stride), (length + padding - 1) // stride) + 1


@dataclass(frozen=True)
class AdaptivePool:
    """As torch's adaptive pooling, for sizes that do not divide the input's."""

    kind: PoolKind
    size: Pair

    def shape(self, x: Shape) -> Shape:
        require(len(x) == 3, f"pooling cannot read shape {x}")
        return (x[0], *self.size)

    def windows(self, axis: int, length: int) -> list[Window]:
        size = self.size[axis]
        edges = [(i * length // size, -(-(i + 1) * length // size)) for i in range(size)]
        return [Window(start, stop, stop - start) for start, stop in edges]


@dataclass(frozen=True)
class Activation:
    """Element-wise, as torch's function of that name.

    `constants` are (low, high) for clip, (slope,) for leaky_relu and (alpha,) for elu.
    """

    kind: ActivationKind
    constants: tuple[float, ...] = ()

    def shape(self, x: Shape) -> Shape:
        return x


@dataclass(frozen=True)
class Softmax:
    """Over the channels."""

    log: bool

    def shape(self, x: Shape) -> Shape:
        return x


@dataclass(frozen=True, eq=False)
class Affine:
    """x * scale + shift. Both have one value for each channel, or both have one for all."""

    scale: Array
    shift: Array

    def shape(self, x: Shape) -> Shape:
        require(len(self.scale) in (1, x[0]), f"{len(self.scale)} scales do not fit shape {x}")
        return x


@dataclass(frozen=True)
class Reshape:
    """In row-major order."""

    target: Shape

    def shape(self, x: Shape) -> Shape:
        require(prod(x) == prod(self.target), f"shape {x} cannot become {self.target}")
        return self.target


@dataclass(frozen=True, eq=False)
class Take:
    """Keeps the channels where `mask` is set."""

    mask: Mask

    def shape(self, x: Shape) -> Shape:
        require(len(self.mask) == x[0], f"a mask of {len(self.mask)} does not fit shape {x}")
        return (int(self.mask.sum()), *x[1:])


@dataclass(frozen=True, eq=False)
class Spread:
    """Places the channels where `mask` is set, with zeros between: the reverse of `Take`."""

    mask: Mask

    def shape(self, x: Shape) -> Shape:
        require(self.mask.sum() == x[0], f"{self.mask.sum()} places do not fit shape {x}")
        return (len(self.mask), *x[1:])


@dataclass(frozen=True)
class Add:
    def shape(self, x: Shape, y: Shape) -> Shape:
        require(x == y, f"shapes {x} and {y} cannot be added")
        return x


@dataclass(frozen=True)
class Concat:
    """Along the channels."""

    def shape(self, *xs: Shape) -> Shape:
        require(len({x[1:] for x in xs}) == 1, f"shapes {xs} cannot be concatenated")
        return (sum(x[0] for x in xs), *xs[0][1:])


Layer = Dense | Conv
Op = (
    Layer
    | Pool
    | AdaptivePool
    | Activation
    | Softmax
    | Affine
    | Reshape
    | Take
    | Spread
    | Add
    | Concat
)
