"""ONNX files, through the onnx package and ONNX Runtime."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor, nn
from torch.nn import functional

from bcdl.capture.readers import graph, layers
from bcdl.capture.readers.graph import Call, Function, Node, Rule, Value
from bcdl.capture.readers.layers import plain, unchanged
from bcdl.errors import require

_PAD_MODES = {b"reflect": "reflect", b"edge": "replicate", b"wrap": "circular"}


def _given(call: Call, name: str, index: int = 0, default: Any = None) -> Any:
    """Later opsets take as an input what earlier ones took as an attribute."""
    found = call.constant(index) if index and call[name] is None else call[name]
    return default if found is None else np.asarray(found).tolist()


def _window(call: Call, kernel: layers.Sizes) -> tuple[layers.Sizes, layers.Sizes, layers.Margins]:
    """Its stride, dilation and padding."""
    axes, auto = len(kernel), call["auto_pad"] or b""
    stride, dilation = (call[name] or [1] * axes for name in ("strides", "dilations"))
    if not auto.startswith(b"SAME"):
        sides = call["pads"] or [0] * 2 * axes
        return stride, dilation, list(zip(sides[:axes], sides[axes:], strict=True))
    margins = layers.same(call.shape()[2:], kernel, stride, dilation)
    return stride, dilation, [(b, a) if auto == b"SAME_LOWER" else (a, b) for a, b in margins]


def _conv(call: Call) -> Function:
    weight = call.constant(1)
    window = _window(call, weight.shape[2:])
    return layers.conv(weight, call.constant(2), *window, call["group"] or 1)


def _gemm(call: Call) -> Function:
    weight, bias = call.constant(1) * _given(call, "alpha", default=1), call.constant(2)
    weight = weight if call["transB"] else weight.T
    if bias is not None:
        bias = np.resize(bias, len(weight)) * _given(call, "beta", default=1)
    return layers.dense(weight, bias)


def _pool(kind: str, call: Call) -> Function:
    kernel = call["kernel_shape"]
    stride, _, margins = _window(call, kernel)
    options = {"count_include_pad": bool(call["count_include_pad"])} if kind == "avg" else {}
    return layers.pool(kind, kernel, stride, margins, call.result.real.shape[2:], **options)


def _batch_norm(call: Call) -> Function:
    names = "weight", "bias", "running_mean", "running_var"
    arrays = {name: call.constant(index) for index, name in enumerate(names, 1)}
    kind = nn.BatchNorm2d if len(call.shape()) == 4 else nn.BatchNorm1d
    return layers.filled(kind(call.shape()[1], call["epsilon"] or 1e-5), **arrays)


def _instance_norm(call: Call) -> Function:
    norm = nn.GroupNorm(call.shape()[1], call.shape()[1], call["epsilon"] or 1e-5)
    return layers.filled(norm, weight=call.constant(1), bias=call.constant(2))


def _layer_norm(call: Call) -> Function:
    norm = nn.LayerNorm(call.constant(1).shape, call["epsilon"] or 1e-5)
    return layers.filled(norm, weight=call.constant(1), bias=call.constant(2))


def _hard_sigmoid(call: Call) -> Function:
    slope, level = _given(call, "alpha", default=0.2), _given(call, "beta", default=0.5)
    return lambda x: (x * slope + level).clamp(0, 1)


def _softmax(function: Function, call: Call) -> Function:
    return partial(function, dim=_given(call, "axis", default=-1))


def _reduction(function: Function, call: Call) -> Function:
    return layers.reduction(function, _given(call, "axes", 1), call["keepdims"] != 0)


def _global(function: Function, call: Call) -> Function:
    return layers.reduction(function, range(2, len(call.shape())), keep=True)


def _pad(call: Call) -> Function:
    margins = np.zeros((len(call.shape()), 2), int)
    margins[_given(call, "axes", 3, ...)] = np.reshape(_given(call, "pads", 1), (2, -1)).T
    if mode := _PAD_MODES.get(call["mode"]):
        return layers.pad(margins[2:].tolist(), mode)
    return layers.pad(margins[1:].tolist(), value=np.ravel(_given(call, "value", 2, 0)).item())


def _resize(call: Call) -> Function:
    places = call["coordinate_transformation_mode"]
    nearest = "nearest" if places == b"asymmetric" else "nearest-exact"
    mode = "linear" if call["mode"] == b"linear" else nearest
    return layers.resize(call.result.real.shape[2:], mode, places == b"align_corners")


def _slice(call: Call) -> Function:
    starts, ends = _given(call, "starts", 1), _given(call, "ends", 2)
    axes = _given(call, "axes", 3, range(len(starts)))
    steps, slices = _given(call, "steps", 4, [1] * len(starts)), [slice(None)] * len(call.shape())
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        slices[axis] = slice(*slice(*bounds).indices(call.shape()[axis]))
    return layers.sliced(call, slices)


def _gather(call: Call) -> Function:
    require(call.constant(1).ndim == 0, "it picks more than one place")
    return partial(torch.select, dim=call["axis"] or 0, index=call.constant(1).item())


_PLAIN: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name.lower()) for name in ("Add", "Sub", "Mul", "Div", "Neg")},
    **{name: getattr(torch, name.lower()) for name in ("Relu", "Sigmoid", "Tanh", "Reciprocal")},
    **{x: getattr(functional, x.lower()) for x in ("Selu", "HardSwish", "Softplus", "Mish")},
}
_RULES: dict[str, Rule] = {
    **{name: plain(function) for name, function in _PLAIN.items()},
    **dict.fromkeys(["Identity", "Dropout", "Cast"], lambda call: unchanged),
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear"], lambda call: unchanged),
    **dict.fromkeys(["Reshape", "Flatten", "Squeeze", "Unsqueeze"], layers.reshape),
    "Resize": _resize,
    "Conv": _conv,
    "Gemm": _gemm,
    "MatMul": lambda call: layers.dense(call.constant(1).T, None),
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "MaxPool": partial(_pool, "max"),
    "AveragePool": partial(_pool, "avg"),
    "GlobalMaxPool": partial(_global, torch.amax),
    "GlobalAveragePool": partial(_global, torch.mean),
    "ReduceMean": partial(_reduction, torch.mean),
    "ReduceSum": partial(_reduction, torch.sum),
    "ReduceMax": partial(_reduction, torch.amax),
    "Clip": lambda c: partial(torch.clamp, min=_given(c, "min", 1), max=_given(c, "max", 2)),
    "LeakyRelu": lambda call: nn.LeakyReLU(_given(call, "alpha", default=0.01)),
    "Elu": lambda call: nn.ELU(_given(call, "alpha", default=1.0)),
    "Gelu": lambda call: nn.GELU((call["approximate"] or b"none").decode()),
    "HardSigmoid": _hard_sigmoid,
    "Softmax": partial(_softmax, torch.softmax),
    "LogSoftmax": partial(_softmax, torch.log_softmax),
    "Concat": layers.concatenate,
    "Split": lambda call: layers.split(call, call["axis"] or 0),
    "Slice": _slice,
    "Gather": _gather,
    "Pad": _pad,
    "Transpose": lambda call: partial(torch.permute, dims=call["perm"] or ()),
}


class File(graph.File):
    runtime, rules = "ONNX Runtime", _RULES

    def __init__(self, path: Path) -> None:
        self.model = onnx.load(path)
        main = self.model.graph
        require(main.node, "It holds no ONNX graph.")
        self.stored = {x.name: onnx.numpy_helper.to_array(x) for x in main.initializer}
        self.inputs = [x.name for x in main.input if x.name not in self.stored]
        self.outputs, self.nodes = [x.name for x in main.output], []
        for node in main.node:
            options = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
            self.nodes.append(Node(node.op_type, [*node.input], [*node.output], options))

    def run(self, random: np.random.Generator) -> dict[str, Value]:
        main, arrays = self.model.graph, {}
        for port in (port for port in main.input if port.name in self.inputs):
            shape = [side.dim_value for side in port.type.tensor_type.shape.dim]
            require(
                shape and min(shape[1:], default=1) > 0,
                f"Its input {port.name!r} has no fixed shape. Give it one, as with "
                "python -m onnxruntime.tools.make_dynamic_shape_fixed.",
            )
            kind = onnx.helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
            arrays[port.name] = graph.probe(random, [max(shape[0], 1), *shape[1:]], kind)
        made = [key for node in self.nodes for key in node.outputs if key]
        main.output.extend(onnx.ValueInfoProto(name=key) for key in made if key not in self.outputs)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = 4  # its errors are raised too
        runtime = onnxruntime.InferenceSession(
            self.model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        arrays |= self.stored | dict(zip(made, runtime.run(made, arrays), strict=True))
        values = {key: Value(np.asarray(array)) for key, array in arrays.items()}
        for name, inputs, outputs, attributes in self.nodes:
            if name in ("QuantizeLinear", "DequantizeLinear"):
                key = (outputs if name == "QuantizeLinear" else inputs)[0]
                scale, *zero = (np.ravel(arrays[each]) for each in inputs[1:] if each)
                grid = scale, zero[0] if zero else 0 * scale, attributes.get("axis", 1)
                values[key] = Value.of(arrays[key], *grid)
        return values
