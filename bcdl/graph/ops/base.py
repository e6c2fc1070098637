"""What every op says about itself.

Shapes leave out the batch, and are (features,) or (channels, height, width): a 1-D signal has
height 1. Either way the first axis is called the channels.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from bcdl.errors import require
from bcdl.graph.weights import Array, Weights

Mask = NDArray[np.bool_]
Shape = tuple[int, ...]
Pair = tuple[int, int]
Option = TypeVar("Option")


class Fields(Protocol):
    """A file being written or read. Each call takes the value to write, or None when reading, and
    returns the value written or read. Fields of one `name` share their statistics."""

    def flag(self, name: str, value: bool | None) -> bool: ...
    def natural(self, name: str, value: int | None) -> int: ...
    def choice(self, name: str, options: Sequence[Option], value: Option | None) -> Option: ...
    def size(self, value: int | None) -> int: ...
    def shape(self, value: Shape | None) -> Shape: ...
    def pair(self, name: str, value: Sequence[int] | None, least: int = 1) -> Pair: ...
    def floats(self, count: int, values: Iterable[float] | None) -> tuple[float, ...]: ...

    def series(self, name: str, count: int, values: Array | None) -> Array:
        """Integers, each coded as its difference from the one before."""

    def mask(self, value: Mask | None, count: int | None = None) -> Mask:
        """Of `count` bits, or else of one for each channel of the op's input."""

    def weights(self, *shape: int) -> Weights:
        """A placeholder that takes no memory. A layer's numbers come later in the file."""


class Cost(NamedTuple):
    """What an op asks of a reader, beyond three temporary arrays of its output's size."""

    entries: int = 0  # handled one at a time: biases, scales, mask bits, windows
    scratch: int = 0  # floats held
    reads: int = 0  # floats that are read over again


class Cut(NamedTuple):
    """An op on fewer channels."""

    op: "Op | None"  # None where nothing is left for it to do
    made: Mask  # the channels that it still makes: at least those that were wanted
    read: list[Mask]  # those that it takes of each input
    needed: list[Mask] | None = None  # of these, the ones that matter, if not all


class Op(ABC):
    """Each method gets one argument for each input: `xs` are shapes, or else batches."""

    arity: ClassVar[int | None] = 1  # how many values it reads; None for any number

    def __bool__(self) -> Literal[True]:
        """Lets mypy read `op and op.field` as the field or None."""
        return True

    @abstractmethod
    def apply(self, *xs: Any, **_: Any) -> Array:
        """The op's meaning, in numpy."""

    def shape(self, *xs: Any, **_: Any) -> Shape:
        """The output's shape, by default the input's. Refuses inputs that do not fit."""
        return xs[0]

    @classmethod
    def stored(cls, fields: Fields, op: Any, *xs: Any, **_: Any) -> "Op":
        """Writes the fields of `op`, if it has any, or with None reads them."""
        return cls()

    def constants(self, *xs: Any, **_: Any) -> Array:
        """As `apply`, where NaN stands for any number that depends on the model's input."""
        return self.apply(*xs)

    def cut(self, wanted: Mask, *xs: Any, **_: Any) -> Cut:
        """What is left of the op if only these of its channels are read. By default, all of it."""
        return Cut(self, np.ones_like(wanted), [np.ones(x[0], bool) for x in xs])

    def cost(self, *xs: Any, **_: Any) -> Cost:
        """Bounds the time and memory that `apply` takes for one example."""
        return Cost()


class Channelwise(Op):
    """Makes each channel from that channel of its inputs, whatever the others hold."""

    def cut(self, wanted: Mask, *xs: Shape) -> Cut:
        return Cut(self, wanted, [wanted] * len(xs))


class Spatial(Channelwise):
    """Works along the height, and along the width, of each channel of a map."""

    @abstractmethod
    def length(self, axis: int, length: int) -> int:
        """The new height (0) or width (1). Refuses an input that does not fit."""

    def shape(self, x: Shape) -> Shape:
        require(len(x) == 3, f"{type(self).__name__} reads a map, and not shape {x}")
        return (x[0], self.length(0, x[1]), self.length(1, x[2]))


def canonical(shape: Shape) -> Shape:
    """The shape that ops give to a tensor of this shape: same channels, same order in memory."""
    if len(shape) < 2:
        return (prod(shape),)
    return (shape[0], prod(shape[1:-1]), shape[-1])


def nonzero_rows(x: Array) -> Mask:
    return np.asarray(x.reshape(len(x), -1).any(1))


def at_least_one(mask: Mask, among: Mask) -> Mask:
    """No tensor may be empty, so a branch that is wholly dead keeps one channel."""
    return mask if mask.any() else among & (among.cumsum() == 1)
