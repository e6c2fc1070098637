"""Activations, scaling by constants, and arithmetic on two values."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np

from bcdl.errors import require
from bcdl.graph.ops.base import Channelwise, Cost, Cut, Fields, Mask, Op, Shape
from bcdl.graph.steps import MAX_CODE, code_of, step_of
from bcdl.graph.weights import Array, along_channels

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
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
SHIFT_UNIT = 1 / 8  # shifts that are multiples of this are stored as integers
_MAX_EXPONENT = 88  # the most that float32 can take the exponential of
_MAX_SHIFT = 2.0**30  # so that their differences stay within what a file can code


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(np.minimum(-x, _MAX_EXPONENT)))


def _elu(x: Array, alpha: float) -> Array:
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))


def _gelu(x: Array) -> Array:
    # numpy has no erf, and `vectorize` would hold a Python float for every element.
    erf = np.fromiter(map(math.erf, (x / math.sqrt(2)).flat), x.dtype, x.size)
    return x * (1 + erf.reshape(x.shape)) / 2


_ACTIVATIONS: dict[ActivationKind, Callable[..., Array]] = {
    "relu": lambda x: np.maximum(x, 0),
    "clip": np.clip,
    "leaky_relu": lambda x, slope: np.where(x > 0, x, slope * x),
    "elu": _elu,
    "selu": lambda x: SELU_SCALE * _elu(x, SELU_ALPHA),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": _gelu,
    "gelu_tanh": lambda x: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "hardsigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hardswish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
}


@dataclass(frozen=True)
class Activation(Channelwise):
    """As torch's function of that name.

    `settings` are (low, high) for clip, (slope,) for leaky_relu and (alpha,) for elu.
    """

    kind: ActivationKind
    settings: tuple[float, ...] = ()

    @classmethod
    def stored(cls, fields: Fields, op: "Activation | None", x: Shape) -> Self:
        kind = fields.choice("activation", get_args(ActivationKind), op and op.kind)
        count = {"clip": 2, "leaky_relu": 1, "elu": 1}.get(kind, 0)
        settings = fields.floats(count, op and op.settings)
        require(op or kind != "clip" or settings[0] <= settings[1], "a clip's range is empty")
        return cls(kind, settings)

    def apply(self, x: Array) -> Array:
        return _ACTIVATIONS[self.kind](x, *self.settings)


@dataclass(frozen=True, eq=False)
class Affine(Op):
    """x * scale + shift. Both have one value for each channel, or both have one for all."""

    scale: Array
    shift: Array

    def shape(self, x: Shape) -> Shape:
        require(len(self.scale) in (1, x[0]), f"{len(self.scale)} scales do not fit shape {x}")
        return x

    @classmethod
    def stored(cls, fields: Fields, op: "Affine | None", x: Shape) -> Self:
        count = x[0] if fields.flag("per channel", op and len(op.scale) > 1) else 1
        scale = _vector(fields, "scale", count, op and op.scale, code_of, _scale_of)
        return cls(scale, _vector(fields, "shift", count, op and op.shift, _eighths, _shift_of))

    def apply(self, x: Array) -> Array:
        return x * along_channels(self.scale, x.ndim - 1) + along_channels(self.shift, x.ndim - 1)

    def constants(self, x: Array) -> Array:
        return self.apply(np.where(along_channels(self.scale, x.ndim - 1) == 0, 0, x))

    def cut(self, wanted: Mask, x: Shape) -> Cut:
        op = Affine(self.scale[wanted], self.shift[wanted]) if len(self.scale) > 1 else self
        return Cut(op, wanted, [wanted])

    def cost(self, x: Shape) -> Cost:
        return Cost(entries=len(self.scale))

    def snapped(self) -> "Affine":
        """Puts back on the grid what round-off alone moved off it, as in x / (1 / scale)."""
        given = self.scale, self.shift
        grid = _scale_of(code_of(self.scale)), _shift_of(_eighths(self.shift))
        close = np.allclose(given, grid, rtol=4 * np.finfo(self.scale.dtype).eps, atol=0)
        return Affine(*np.array(grid, self.scale.dtype)) if close else self


def _scale_of(codes: Array) -> Array:
    return step_of(codes.clip(-MAX_CODE, MAX_CODE))


def _eighths(shift: Array) -> Array:
    return np.rint(np.nan_to_num(shift).clip(-_MAX_SHIFT, _MAX_SHIFT) / SHIFT_UNIT).astype(np.int64)


def _shift_of(eighths: Array) -> Array:
    return (eighths * SHIFT_UNIT).astype(np.float32)


def _vector(
    fields: Fields,
    name: str,
    count: int,
    values: Array | None,
    to_codes: Callable[[Array], Array],
    from_codes: Callable[[Array], Array],
) -> Array:
    """Stores integer codes where they are exact, and nothing where they are all 0."""
    codes = exact = None
    if values is not None:
        codes = to_codes(np.nan_to_num(values))
        exact = np.array_equal(from_codes(codes), values.astype(np.float32))
    if not fields.flag(f"{name} codes", exact):
        return np.array(fields.floats(count, values), np.float32)
    if fields.flag(f"{name} idle", codes is not None and not codes.any()):
        return from_codes(np.zeros(count, np.int64))
    return from_codes(fields.series(name, count, codes))


@dataclass(frozen=True)
class Arithmetic(Op):
    """On two values of one rank. An axis of length 1 is broadcast."""

    symbol: ClassVar[str]
    function: ClassVar[Any]  # on arrays and tensors alike
    arity = 2

    def shape(self, x: Shape, y: Shape) -> Shape:
        fits = len(x) == len(y) and all(m == n or 1 in (m, n) for m, n in zip(x, y, strict=True))
        require(fits, f"shapes {x} and {y} do not broadcast")
        return tuple(map(max, x, y))

    def apply(self, x: Array, y: Array) -> Array:
        return self.function(x, y)

    def cut(self, wanted: Mask, *xs: Shape) -> Cut:
        return Cut(self, wanted, [wanted if x[0] > 1 else np.ones(1, bool) for x in xs])


class Add(Arithmetic):
    symbol, function = "+", operator.add


class Subtract(Arithmetic):
    symbol, function = "-", operator.sub


class Multiply(Arithmetic):
    symbol, function = "*", operator.mul

    def constants(self, x: Array, y: Array) -> Array:
        return np.where((x == 0) | (y == 0), 0, x * y)  # a dead channel stays dead behind a gate


class Divide(Arithmetic):
    symbol, function = "/", operator.truediv
