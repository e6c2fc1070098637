"""Layers, norms and pooling."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from bcdl.capture.aten.call import Call, axis_of, rule
from bcdl.capture.aten.elementwise import scaled
from bcdl.capture.calls import as_array
from bcdl.capture.traced import Traced
from bcdl.errors import require
from bcdl.graph import ops
from bcdl.graph.ops import Pair
from bcdl.graph.weights import Weights, along_channels


def _pair(values: Any, height: int, axes: int | None = None) -> Pair:
    """(height, width) from torch's list, which has one entry in 1-D, or for a square."""
    return (height if (axes or len(values)) == 1 else values[0], values[-1])


def _weights(call: Call, *kernel: int) -> tuple[Weights, ops.Origin]:
    values = as_array(call["weight"])
    rows, columns = values.shape[:2]
    bias = np.zeros(rows, values.dtype) if call["bias"] is None else as_array(call["bias"])
    weights = Weights.of(values.reshape(rows, columns, *kernel), bias)
    return weights, ops.Origin(call.origin, np.arange(rows), np.arange(columns))


@rule("linear")
def _linear(call: Call) -> Traced:
    last = axis_of(-1, call.x.shape)
    x, view = call.x.leading([last])
    if prod(view) == view[0]:
        weights, origin = _weights(call)
        x = x.through(ops.Dense(weights, origin=origin), view[:1])
    else:
        weights, origin = _weights(call, 1, 1)
        x = x.through(ops.Conv(weights, origin=origin))
    return x.sized({last: call.result[-1]})


@rule("conv1d", "conv2d")
def _conv(call: Call) -> Traced:
    x, axes = call.x.arranged(), call["weight"].dim() - 2
    require(len(x.shape) == axes + 1, "its input has no batch axis")
    kernel, dilation = _pair(call["weight"].shape[2:], 1), _pair(call["dilation"], 1, axes)
    if call["padding"] == "same":
        totals = [d * (k - 1) for d, k in zip(dilation, kernel, strict=True)]
    else:
        margins = [0] if call["padding"] == "valid" else call["padding"]
        totals = [2 * margin for margin in _pair(margins, 0, axes)]
    rows, columns = ((total // 2, total - total // 2) for total in totals)
    weights, origin = _weights(call, *kernel)
    stride = _pair(call["stride"], 1, axes)
    op = ops.Conv(weights, stride, (rows, columns), dilation, call["groups"], origin=origin)
    return replace(x.through(op), shape=call.result)


@rule("batch_norm", "native_batch_norm", "_native_batch_norm_legit")
@rule("_native_batch_norm_legit_no_training", "_native_batch_norm_legit_functional")
def _batch_norm(call: Call) -> Traced:
    require(call["running_var"] is not None, "it keeps no running statistics")
    require(not call["training"], "it uses each batch's statistics, so pass training=self.training")
    return _with_running_statistics(call)


def _with_running_statistics(call: Call) -> Traced:
    scale = 1 / np.sqrt(as_array(call["running_var"]) + call["eps"])
    if call["weight"] is not None:
        scale *= as_array(call["weight"])
    shift = -as_array(call["running_mean"]) * scale
    if call["bias"] is not None:
        shift += as_array(call["bias"])
    rank = len(call.result)
    return scaled(call.x, along_channels(scale, rank), along_channels(shift, rank))


@rule("group_norm", "instance_norm")
def _group_norm(call: Call) -> Traced:
    if call["use_input_stats"] is False:
        return _with_running_statistics(call)
    x, view = call.x.leading([0])
    x = x.through(ops.GroupNorm(view[0] // (call["num_groups"] or view[0]), call["eps"]))
    return _weighted(x, call, (view[0], *[1] * (len(x.shape) - 1)))


@rule("layer_norm")
def _layer_norm(call: Call) -> Traced:
    x, shape = call.x, tuple(call["normalized_shape"])
    axes = range(axis_of(-len(shape), x.shape), len(x.shape))
    if len(axes) == len(x.shape) > 1:
        return _weighted(x.through(ops.GroupNorm(x.held[0], call["eps"])), call, shape)
    x, view = x.leading(axes)
    return _weighted(x.through(ops.LayerNorm(call["eps"]), view), call, shape)


def _weighted(x: Traced, call: Call, shape: ops.Shape) -> Traced:
    given = {"scale": call["weight"], "shift": call["bias"]}
    parts = {key: as_array(part).reshape(shape) for key, part in given.items() if part is not None}
    return scaled(x, **parts) if parts else x


@rule("softmax", "_softmax", "log_softmax", "_log_softmax")
def _softmax(call: Call) -> Traced:
    x, _ = call.x.leading([axis_of(call["dim"], call.result)])
    return x.through(ops.Softmax(log="log" in call.name))


@rule("max_pool1d", "max_pool2d", "max_pool1d_with_indices", "max_pool2d_with_indices")
@rule("avg_pool1d", "avg_pool2d", "adaptive_avg_pool1d", "adaptive_avg_pool2d")
@rule("adaptive_max_pool1d", "adaptive_max_pool2d", "_adaptive_avg_pool2d")
def _pool(call: Call) -> Traced:
    kind: ops.PoolKind = "max" if "max" in call.name else "average"
    x, axes = call.x.arranged(), 1 if "1d" in call.name else 2
    require(len(x.shape) == axes + 1, "it must pool within each channel")
    op: ops.Op
    if "adaptive" in call.name:
        (height, width), size = _pair(x.shape[1:], 1), _pair(call.result[1:], 1)
        kernel = (height // size[0], width // size[1])
        uneven = height % size[0] or width % size[1]
        op = ops.AdaptivePool(kind, size) if uneven else ops.Pool(kind, kernel, kernel)
    else:
        require(set(call["dilation"] or [1]) == {1}, "dilated pooling is not supported")
        require(call["divisor_override"] is None, "divisor_override is not supported")
        kernel = _pair(call["kernel_size"], 1, axes)
        stride = _pair(call["stride"] or call["kernel_size"], 1, axes)
        padding, counted = _pair(call["padding"], 0, axes), bool(call["count_include_pad"])
        op = ops.Pool(kind, kernel, stride, padding, call["ceil_mode"], counted)
    return replace(x.through(op), shape=call.result)


@rule("mean", "sum", "amax", "max")
def _reduction(call: Call) -> Traced:
    require(call["other"] is None, "it can take a maximum only along an axis")
    kind: ops.PoolKind = "max" if "max" in call.name else "average"
    x, dims = call.x, np.atleast_1d(call["dim"] or 0).tolist()
    lengths = {axis: x.shape[axis] for axis in (axis_of(dim, x.shape) for dim in dims)}
    x = x.along(lengths, lambda length: 1, lambda window: ops.Pool(kind, window, window))
    if call.name == "sum":
        x = scaled(x, np.array(prod(lengths.values()), np.float32))
    return x.reshaped(call.result)
