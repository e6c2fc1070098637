"""What each of torch's ATen operators becomes in a program."""

from math import inf, isclose
from typing import Any, cast, get_args

import numpy as np
import torch

from bcdl.capture.calls import as_array
from bcdl.errors import require
from bcdl.graph import ops
from bcdl.graph.interpreter import SELU_ALPHA, SELU_SCALE
from bcdl.graph.ops import Pair, Shape
from bcdl.graph.weights import FloatWeights

Arguments = dict[str, Any]

# These move no number: the reshape that follows every op is all they need.
_VIEWS = {
    *("view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("clone", "alias", "detach", "contiguous", "to", "_to_copy", "view_as", "reshape_as"),
}
_SYNONYMS = {
    "concat": "cat",
    "concatenate": "cat",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "clip": "clamp",
}


class Traced:
    """A tensor that depends on the input: a value of the program, and its shape in torch."""

    def __init__(self, value: int, shape: Shape) -> None:
        self.value, self.shape = value, shape  # without the batch


def translate(name: str, given: Arguments, result: Shape, origin: str) -> ops.Op | None:
    """The op for a call whose output has shape `result`, or None if it only reshapes."""
    name = _SYNONYMS.get(name, name)
    first, *others = given.values()
    if name in _VIEWS:
        return None
    if "dropout" in name:
        require(not given["train"], "it stays on in evaluation, so pass training=self.training")
        return None
    if name == "neg":
        return _arithmetic("mul", {**given, "other": -1}, result)
    if name == "cat":
        require(_axis(given["dim"], result) == 0, "only channels can be concatenated")
        require(all(isinstance(x, Traced) for x in first), "a constant cannot be concatenated")
        return ops.Concat()
    if name in ("add", "sub", "rsub", "mul", "div"):
        return _arithmetic(name, given, result)
    only_first = isinstance(first, Traced) and not any(isinstance(x, Traced) for x in others)
    require(only_first, "only its first argument may depend on the input")
    if name in ("linear", "conv1d", "conv2d"):
        return _layer(name, given, origin)
    if "batch_norm" in name:
        return _batch_norm(given)
    if "pool" in name and name.removesuffix("_with_indices").endswith(("1d", "2d")):
        return _pool(name, given, first.shape, result)
    if name in ("mean", "amax", "max"):
        return _reduction("average" if name == "mean" else "max", given.get("dim"), first.shape)
    if name.lstrip("_") in ("softmax", "log_softmax"):
        require(_axis(given["dim"], result) == 0, "it must run over the channels")
        return ops.Softmax(log="log" in name)
    return _activation(name, given)


def _axis(dim: int, shape: Shape) -> int:
    """torch's `dim` as an axis of one example; the batch is -1."""
    return dim % (len(shape) + 1) - 1


def _pair(values: Any, height: int, axes: int | None = None) -> Pair:
    """(height, width) from torch's list, which has one entry in 1-D, or for a square."""
    return (height if (axes or len(values)) == 1 else values[0], values[-1])


def _layer(name: str, given: Arguments, origin: str) -> ops.Layer:
    values = as_array(given["weight"])
    require(len(given["input"].shape) == values.ndim - 1, "its input has an extra or missing axis")
    bias = np.zeros(len(values), values.dtype) if given["bias"] is None else as_array(given["bias"])
    source = ops.Origin(origin, np.arange(values.shape[0]), np.arange(values.shape[1]))
    if name == "linear":
        return ops.Dense(FloatWeights(values, np.ones(1, values.dtype), bias), source)
    axes = values.ndim - 2
    values = values.reshape(*values.shape[:2], *_pair(values.shape[2:], 1))
    dilation = _pair(given["dilation"], 1, axes)
    if given["padding"] == "same":
        totals = [d * (k - 1) for d, k in zip(dilation, values.shape[2:], strict=True)]
    else:
        totals = [
            2 * p for p in _pair([0] if given["padding"] == "valid" else given["padding"], 0, axes)
        ]
    rows, columns = ((total // 2, total - total // 2) for total in totals)
    weights = FloatWeights(values, np.ones(1, values.dtype), bias)
    stride = _pair(given["stride"], 1, axes)
    return ops.Conv(weights, stride, (rows, columns), dilation, given["groups"], source)


def _batch_norm(given: Arguments) -> ops.Affine:
    require(given.get("running_var") is not None, "it keeps no running statistics")
    scale = 1 / np.sqrt(as_array(given["running_var"]) + given["eps"])
    if given["weight"] is not None:
        scale *= as_array(given["weight"])
    shift = -as_array(given["running_mean"]) * scale
    return ops.Affine(scale, shift if given["bias"] is None else shift + as_array(given["bias"]))


def _pool(name: str, given: Arguments, source: Shape, result: Shape) -> ops.Op:
    kind: ops.PoolKind = "max" if "max" in name else "average"
    axes = 1 if "1d" in name else 2
    require(len(source) == axes + 1, "it must pool within each channel")
    if "adaptive" in name:
        (height, width), size = _pair(source[1:], 1), _pair(result[1:], 1)
        if height % size[0] or width % size[1]:
            return ops.AdaptivePool(kind, size)
        kernel = (height // size[0], width // size[1])
        return ops.Pool(kind, kernel, kernel)
    require(name.startswith(("max_pool", "avg_pool")), "only max and average pooling are known")
    require(set(given.get("dilation", [1])) == {1}, "dilated pooling is not supported")
    require(given.get("divisor_override") is None, "divisor_override is not supported")
    kernel = _pair(given["kernel_size"], 1, axes)
    stride = _pair(given["stride"] or given["kernel_size"], 1, axes)
    padding = _pair(given["padding"], 0, axes)
    counted = given.get("count_include_pad", False)
    return ops.Pool(kind, kernel, stride, padding, given["ceil_mode"], counted)


def _reduction(kind: ops.PoolKind, dims: int | list[int] | None, source: Shape) -> ops.Pool:
    axes = [_axis(dim, source) for dim in ([dims] if isinstance(dims, int) else dims or [0])]
    require(min(axes) > 0 and len(source) <= 3, "it must pool within each channel")
    size = _pair([side if axis in axes else 1 for axis, side in enumerate(source)][1:], 1)
    return ops.Pool(kind, size, size)


def _arithmetic(name: str, given: Arguments, result: Shape) -> ops.Op:
    x, other = given["self"], given["other"]
    require(given.get("alpha", 1) == 1 and not given.get("rounding_mode"), "it has extra options")
    if name != "div" and not isinstance(x, Traced):
        x, other, name = other, x, {"sub": "rsub", "rsub": "sub"}.get(name, name)
    require(isinstance(x, Traced) and x.shape == result, "it broadcasts or inverts its input")
    if isinstance(other, Traced):
        require(name == "add" and other.shape == result, "only equal shapes can be added")
        return ops.Add()
    constant = as_array(torch.as_tensor(other))
    axes = (1,) * (len(result) + 1 - constant.ndim) + constant.shape
    require(constant.size in (1, axes[1]), "a constant may differ only between channels")
    constant = constant.ravel()
    if name in ("mul", "div"):
        return ops.Affine(constant if name == "mul" else 1 / constant, np.zeros_like(constant))
    sign = np.full_like(constant, -1 if name == "rsub" else 1)
    return ops.Affine(sign, -constant if name == "sub" else constant)


def _activation(name: str, given: Arguments) -> ops.Activation:
    match name:
        case "relu6":
            return ops.Activation("clip", (0.0, 6.0))
        case "hardtanh":
            return ops.Activation("clip", (given["min_val"], given["max_val"]))
        case "clamp" | "clamp_min" | "clamp_max":
            low, high = given.get("min"), given.get("max")
            scalars = all(torch.as_tensor(bound).numel() == 1 for bound in {low, high} - {None})
            require(scalars, "its bounds must be single numbers")
            bounds = (-inf if low is None else float(low), inf if high is None else float(high))
            return ops.Activation("clip", bounds)
        case "leaky_relu":
            return ops.Activation("leaky_relu", (given["negative_slope"],))
        case "elu" if given["scale"] == given["input_scale"] == 1:
            return ops.Activation("elu", (given["alpha"],))
        case "elu" if isclose(given["alpha"], SELU_ALPHA) and isclose(given["scale"], SELU_SCALE):
            return ops.Activation("selu")  # what SELU(inplace=True) exports as
        case "softplus":
            default = given["beta"] == 1 and given["threshold"] >= 20
            require(default, "only the default beta and threshold are supported")
        case "gelu" if given["approximate"] == "tanh":
            return ops.Activation("gelu_tanh")
    known = name in get_args(ops.ActivationKind) and name != "elu"
    require(known, "the file format has no such op")
    return ops.Activation(cast(ops.ActivationKind, name))
