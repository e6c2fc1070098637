"""Arithmetic and activations."""

from dataclasses import replace
from itertools import combinations_with_replacement
from math import inf, isclose, prod
from typing import Any, cast, get_args

import numpy as np
import torch

from bcdl.capture.aten.call import Call, rule
from bcdl.capture.aten.moves import expanded
from bcdl.capture.calls import as_array
from bcdl.capture.refusal import UNKNOWN_OP
from bcdl.capture.traced import Traced
from bcdl.errors import BcdlError, require
from bcdl.graph import ops
from bcdl.graph.ops import Shape, canonical
from bcdl.graph.ops.elementwise import SELU_ALPHA, SELU_SCALE
from bcdl.graph.weights import Array

_ARITHMETIC: dict[str, ops.Op] = {
    "add": ops.Add(),
    **dict.fromkeys(("sub", "subtract", "rsub"), ops.Subtract()),
    **dict.fromkeys(("mul", "multiply"), ops.Multiply()),
    **dict.fromkeys(("div", "divide", "true_divide"), ops.Divide()),
}
_ZERO, _ONE = np.zeros((), np.float32), np.ones((), np.float32)


def scaled(x: Traced, scale: Array = _ONE, shift: Array = _ZERO) -> Traced:
    """x * scale + shift, for constants that broadcast against one example."""
    scale, shift = np.broadcast_arrays(scale, shift)
    both = np.stack([scale, shift]).reshape(2, *[1] * (len(x.shape) - scale.ndim), *scale.shape)
    varying = [axis for axis, length in enumerate(both.shape[1:]) if length > 1]
    x, view = x.leading(varying) if varying else (x, canonical(x.held))
    both = both.transpose(0, *(1 + axis for axis in x.order))
    return x.through(ops.Affine(*both.reshape(2, -1)), view)


@rule(*_ARITHMETIC)
def _arithmetic(call: Call) -> Traced:
    require(call["alpha"] in (None, 1) and not call["rounding_mode"], "it has extra options")
    op, x, y = _ARITHMETIC[call.name], call["self"], call["other"]
    if call.name == "rsub":
        x, y = y, x
    traced = [operand for operand in (x, y) if isinstance(operand, Traced)]
    aligned = all(len(operand.shape) == len(call.result) for operand in traced)
    require(aligned, "it moves numbers between examples")
    if len(traced) == 2:
        return _combined(op, x, y)
    first = isinstance(x, Traced)
    constant, x = _constant(y if first else x, call.result), expanded(traced[0], call.result)
    match op:
        case ops.Add():
            return scaled(x, shift=constant)
        case ops.Subtract():
            return scaled(x, shift=-constant) if first else scaled(x, -_ONE, constant)
        case ops.Divide() if first:
            return scaled(x, 1 / constant)
    return scaled(_inverse(x) if isinstance(op, ops.Divide) else x, constant)


def _constant(value: Any, result: Shape) -> Array:
    constant = as_array(torch.as_tensor(value))
    if constant.ndim <= len(result):
        return constant
    require((constant == constant[0]).all(), "a constant differs between examples")
    return constant[0]


def _combined(op: ops.Op, x: Traced, y: Traced) -> Traced:
    """Holds the smaller as the larger is held, and finds three axes on which both broadcast."""
    order = max(x, y, key=lambda operand: prod(operand.shape)).order
    x, y = x.arranged(order), y.arranged(order)
    result = x.sized(dict(enumerate(map(max, x.shape, y.shape))))
    cuts = combinations_with_replacement(range(1, len(order) + 1), 2)
    options = [[canonical(z.held) for z in (x, y, result)]] + [
        [(prod(z.held[:i]), prod(z.held[i:j]), prod(z.held[j:])) for z in (x, y, result)]
        for i, j in cuts
    ]
    for first, second, whole in options:
        if all({m, n} <= {1, both} for m, n, both in zip(first, second, whole, strict=True)):
            return replace(result, value=x.tape.emit(op, x.read(first), y.read(second)))
    raise BcdlError(f"shapes {x.shape} and {y.shape} broadcast along too many axes")


def _inverse(x: Traced) -> Traced:
    return _combined(ops.Divide(), scaled(x, _ZERO, _ONE), x)


rule("reciprocal")(lambda call: _inverse(call.x))
rule("neg")(lambda call: scaled(call.x, -_ONE))


@rule("square", "pow")
def _square(call: Call) -> Traced:
    squares = call.name == "square" or bool((torch.as_tensor(call["exponent"]) == 2).all())
    require(squares, "the only power that the file format has is 2")
    return _combined(ops.Multiply(), call.x, call.x)


@rule("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout", "native_dropout")
def _dropout(call: Call) -> Traced:
    require(not call["train"], "it stays on in evaluation, so pass training=self.training")
    return call.x


@rule(*get_args(ops.ActivationKind), "relu6", "hardtanh", "clamp", "clamp_min", "clamp_max")
def _activate(call: Call) -> Traced:
    return call.x.through(_activation(call))


def _activation(call: Call) -> ops.Activation:
    match call.name:
        case "relu6":
            return ops.Activation("clip", (0.0, 6.0))
        case "hardtanh":
            return ops.Activation("clip", (call["min_val"], call["max_val"]))
        case "clip" | "clamp" | "clamp_min" | "clamp_max":
            low, high = call["min"], call["max"]
            scalars = all(torch.as_tensor(bound).numel() == 1 for bound in {low, high} - {None})
            require(scalars, "its bounds must be single numbers")
            bounds = (-inf if low is None else float(low), inf if high is None else float(high))
            return ops.Activation("clip", (min(bounds), bounds[1]))
        case "leaky_relu":
            return ops.Activation("leaky_relu", (call["negative_slope"],))
        case "elu" if call["scale"] == call["input_scale"] == 1:
            return ops.Activation("elu", (call["alpha"],))
        case "elu":  # what SELU(inplace=True) exports as
            selu = isclose(call["alpha"], SELU_ALPHA) and isclose(call["scale"], SELU_SCALE)
            require(selu, UNKNOWN_OP)
            return ops.Activation("selu")
        case "softplus":
            default = call["beta"] == 1 and call["threshold"] >= 20
            require(default, "only the default beta and threshold are supported")
        case "gelu" if call["approximate"] == "tanh":
            return ops.Activation("gelu_tanh")
    return ops.Activation(cast(ops.ActivationKind, call.name))
