"""Runs a program in numpy."""

import math
from collections.abc import Callable
from typing import assert_never

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bcdl.graph import ops
from bcdl.graph.limits import working_floats
from bcdl.graph.program import Program
from bcdl.graph.weights import Array, along_channels

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_CHUNK_FLOATS = 1 << 23  # batches run in pieces of about this much working memory


def _sigmoid(x: Array) -> Array:
    return (1 + np.tanh(x / 2)) / 2


def _elu(x: Array, alpha: float) -> Array:
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))


def _gelu(x: Array) -> Array:
    # numpy has no erf, and `vectorize` would hold a Python float for every element.
    erf = np.fromiter(map(math.erf, (x / math.sqrt(2)).flat), x.dtype, x.size)
    return x * (1 + erf.reshape(x.shape)) / 2


_ACTIVATIONS: dict[ops.ActivationKind, Callable[..., Array]] = {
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


def predict(program: Program, x: Array) -> Array:
    """Outputs for a batch of floats, each example shaped as the signature says."""
    if program.signature.layout == "channels_last":
        x = np.moveaxis(x, -1, 1)
    x = x.reshape(len(x), *program.shapes[0])
    chunk = max(1, _CHUNK_FLOATS // working_floats(program))
    outputs = np.empty((len(x), *program.shapes[-1]), x.dtype)
    for start in range(0, len(x), chunk):
        outputs[start : start + chunk] = program.run(
            x[start : start + chunk], lambda index, xs: apply(program.nodes[index].op, *xs)
        )
    return outputs.reshape(len(x), *program.output_shape)


def apply(op: ops.Op, x: Array, *others: Array) -> Array:
    """One op on a batch."""
    match op:
        case ops.Dense():
            return x @ op.weights.real.T + op.weights.bias
        case ops.Conv():
            return _convolve(op, x)
        case ops.Pool() | ops.AdaptivePool():
            return _pool_axis(op, _pool_axis(op, x, 0), 1)
        case ops.Activation():
            return _ACTIVATIONS[op.kind](x, *op.constants)
        case ops.Softmax():
            x = x - x.max(1, keepdims=True)
            x = x - np.log(np.exp(x).sum(1, keepdims=True))
            return x if op.log else np.exp(x)
        case ops.Affine():
            return x * along_channels(op.scale, x.ndim - 1) + along_channels(op.shift, x.ndim - 1)
        case ops.Reshape():
            return x.reshape(len(x), *op.target)
        case ops.Take():
            return x[:, op.mask]
        case ops.Spread():
            spread = np.zeros((len(x), len(op.mask), *x.shape[2:]), x.dtype)
            spread[:, op.mask] = x
            return spread
        case ops.Add():
            return x + others[0]
        case ops.Concat():
            return np.concatenate([x, *others], 1)
    assert_never(op)


def _convolve(op: ops.Conv, x: Array) -> Array:
    shape = op.shape(x.shape[1:])
    patches = sliding_window_view(np.pad(x, ((0, 0), (0, 0), *op.padding)), op.span, (2, 3))
    patches = patches[..., :: op.stride[0], :: op.stride[1], :: op.dilation[0], :: op.dilation[1]]
    columns = patches.transpose(0, 1, 4, 5, 2, 3).reshape(
        len(x), op.groups, -1, math.prod(shape[1:])
    )
    filters = op.weights.real.reshape(op.groups, shape[0] // op.groups, -1)
    return (filters @ columns).reshape(len(x), *shape) + along_channels(op.weights.bias, 3)


def _pool_axis(op: ops.Pool | ops.AdaptivePool, x: Array, axis: int) -> Array:
    # With the pooled axis outermost, each window is a reduction over whole slabs.
    slabs = np.ascontiguousarray(np.moveaxis(x, 2 + axis, 0))
    pooled = [
        slabs[start:stop].max(0) if op.kind == "max" else slabs[start:stop].sum(0) / divisor
        for start, stop, divisor in op.windows(axis, len(slabs))
    ]
    return np.moveaxis(np.stack(pooled), 0, 2 + axis)
