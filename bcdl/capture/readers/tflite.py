"""TensorFlow Lite files, through LiteRT. Their maps are channels last. Each op moves the channels
to the front and back again, and capturing a graph cancels those moves."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from torch import Tensor, nn
from torch.nn import functional

from bcdl.capture.readers import graph, layers
from bcdl.capture.readers.graph import Call, Function, Node, Rule, Step, Value
from bcdl.capture.readers.layers import chain, plain, unchanged
from bcdl.errors import require

_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_FUSED = schema.ActivationFunctionType
_ACTIVATIONS: dict[int, Function] = {
    _FUSED.NONE: unchanged,
    _FUSED.RELU: torch.relu,
    _FUSED.RELU_N1_TO_1: functional.hardtanh,
    _FUSED.RELU6: functional.relu6,
    _FUSED.TANH: torch.tanh,
}


def _first(x: Tensor) -> Tensor:
    return x.permute(0, x.dim() - 1, *range(1, x.dim() - 1))


def _last(x: Tensor) -> Tensor:
    return x.permute(0, *range(2, x.dim()), 1)


def _fused(call: Call) -> Function:
    return _ACTIVATIONS[call["fusedActivationFunction"] or _FUSED.NONE]


def _margins(call: Call, kernel: layers.Sizes, dilation: layers.Sizes) -> layers.Margins:
    if call["padding"] == schema.Padding.VALID:
        return [(0, 0), (0, 0)]
    return layers.same(call.shape()[1:3], kernel, (call["strideH"], call["strideW"]), dilation)


def _conv(order: tuple[int, ...], call: Call) -> Function:
    weight, stride = call.constant(1).transpose(order), (call["strideH"], call["strideW"])
    dilation = call["dilationHFactor"], call["dilationWFactor"]
    margins, groups = _margins(call, weight.shape[2:], dilation), call.shape()[3] // weight.shape[1]
    layer = layers.conv(weight, call.constant(2), stride, dilation, margins, groups)
    return chain(_first, layer, _fused(call), _last)


def _dense(call: Call) -> Function | Step:
    weight, bias, source = call.constant(1), call.constant(2), call.node.inputs[0]
    while (maker := call.makers[source]) and maker.name == "RESHAPE":
        source = maker.inputs[0]
    whole = call.values[source].real
    if not (maker and whole.ndim > 2 and whole[0].size == weight.shape[1]):
        flat = call.shape()[-1] != weight.shape[1]
        return chain(*[nn.Flatten()] * flat, layers.dense(weight, bias), _fused(call))
    # It reads a flattened map. With its columns in the order of channels first, nothing is moved.
    weight = np.moveaxis(weight.reshape(-1, *whole.shape[1:]), -1, 1).reshape(weight.shape)
    parts = _first, nn.Flatten(), layers.dense(weight, bias), _fused(call), layers.reshape(call)
    return Step(chain(*parts), [source])


def _pool(kind: str, call: Call, **options: bool) -> Function:
    kernel, stride = (call["filterHeight"], call["filterWidth"]), (call["strideH"], call["strideW"])
    margins, size = _margins(call, kernel, (1, 1)), call.result.real.shape[1:3]
    pool = layers.pool(kind, kernel, stride, margins, size, **options)
    return chain(_first, pool, _fused(call), _last)


def _reshape(call: Call) -> Function:
    """Keras wraps each 1-D layer in two of these, which leave the channels as they are."""
    old, new, reshape = call.shape(), call.result.real.shape, layers.reshape(call)
    if min(len(old), len(new)) < 3 or old[-1] != new[-1]:
        return reshape
    return lambda x: _last(_first(x).reshape(len(x), new[-1], *new[1:-1]))


def _arithmetic(function: Function, call: Call) -> Step:
    activation = _fused(call)
    return Step(lambda a, b: activation(function(a, b)), call.node.inputs)


def _bound(side: str, call: Call) -> Function:
    require(call.constant(1).size == 1, "its bound is no single number")
    return partial(torch.clamp, **{side: call.constant(1).item()})


def _pad(mode: str, call: Call) -> Function:
    margins, value = call.constant(1).tolist(), call.constant(2)
    pad = layers.pad(margins[1:-1], mode, None if value is None else value.item())
    return chain(_first, pad, _last, layers.pad(margins[-1:]))


def _resize(mode: str, call: Call) -> Function:
    mode += "-exact" * (mode == "nearest" and call["halfPixelCenters"])
    resize = layers.resize(call.result.real.shape[1:3], mode, call["alignCorners"])
    return chain(_first, resize, _last)


def _slice(call: Call) -> Function:
    pairs = zip(call.constant(1).tolist(), call.result.real.shape, strict=True)
    return layers.sliced(call, [slice(start, start + length) for start, length in pairs])


def _strided_slice(call: Call) -> Function:
    slices, bounds = [], np.column_stack([call.constant(index) for index in (1, 2, 3)])
    for axis, (start, stop, stride) in enumerate(bounds.tolist()):
        begin, end, single = (call[f"{x}Mask"] >> axis & 1 for x in ("begin", "end", "shrinkAxis"))
        stop = (start + 1 or None) if single else None if end else stop
        slices.append(slice(None if begin else start, stop, stride))
    return layers.sliced(call, slices)


def _reduction(function: Function, call: Call) -> Function:
    return layers.reduction(function, call.constant(1), call["keepDims"])


def _softmax(call: Call) -> Function:
    beta = call["beta"]
    return lambda x: torch.softmax(x if beta == 1 else x * beta, -1)


_PLAIN: dict[str, Callable[..., Tensor]] = {
    "RELU": torch.relu,
    "RELU6": functional.relu6,
    "RELU_N1_TO_1": functional.hardtanh,
    "RELU_0_TO_1": partial(torch.clamp, min=0, max=1),
    "LOGISTIC": torch.sigmoid,
    "TANH": torch.tanh,
    "ELU": functional.elu,
    "HARD_SWISH": functional.hardswish,
    "LOG_SOFTMAX": partial(torch.log_softmax, dim=-1),
    "NEG": torch.neg,
    "SQUARE": torch.square,
    **dict.fromkeys(["QUANTIZE", "DEQUANTIZE", "CAST"], unchanged),
}
_RULES: dict[str, Rule] = {
    **{name: plain(function) for name, function in _PLAIN.items()},
    **{x: partial(_arithmetic, getattr(torch, x.lower())) for x in ("ADD", "SUB", "MUL", "DIV")},
    **dict.fromkeys(["RESHAPE", "SQUEEZE", "EXPAND_DIMS"], _reshape),
    **dict.fromkeys(["PAD", "PADV2"], partial(_pad, "constant")),
    "MIRROR_PAD": partial(_pad, "reflect"),
    "CONV_2D": partial(_conv, (0, 3, 1, 2)),
    "DEPTHWISE_CONV_2D": partial(_conv, (3, 0, 1, 2)),
    "FULLY_CONNECTED": _dense,
    "MAX_POOL_2D": partial(_pool, "max"),
    "AVERAGE_POOL_2D": partial(_pool, "avg", count_include_pad=False),
    "MEAN": partial(_reduction, torch.mean),
    "SUM": partial(_reduction, torch.sum),
    "REDUCE_MAX": partial(_reduction, torch.amax),
    "MAXIMUM": partial(_bound, "min"),
    "MINIMUM": partial(_bound, "max"),
    "LEAKY_RELU": lambda call: nn.LeakyReLU(call["alpha"]),
    "GELU": lambda call: nn.GELU("tanh" if call["approximate"] else "none"),
    "SOFTMAX": _softmax,
    "CONCATENATION": layers.concatenate,
    "SPLIT": lambda call: Step(layers.split(call, call.constant(0).item()), call.node.inputs[1:]),
    "SPLIT_V": lambda call: layers.split(call, call.constant(2).item()),
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "TRANSPOSE": lambda call: partial(torch.permute, dims=call.constant(1).tolist()),
    "RESIZE_NEAREST_NEIGHBOR": partial(_resize, "nearest"),
    "RESIZE_BILINEAR": partial(_resize, "linear"),
}


class File(graph.File):
    runtime, rules = "LiteRT", _RULES

    def __init__(self, path: Path) -> None:
        self.content = path.read_bytes()
        require(schema.Model.ModelBufferHasIdentifier(self.content, 0), "It is no TFLite model.")
        model = schema.ModelT.InitFromPackedBuf(self.content, 0)
        main, self.nodes = model.subgraphs[0], []
        self.inputs, self.outputs = _keys(main.inputs), _keys(main.outputs)
        for op in main.operators:
            code = model.operatorCodes[op.opcodeIndex]
            name = _NAMES.get(max(code.builtinCode, code.deprecatedBuiltinCode), "an unknown one")
            name = code.customCode.decode() if name == "CUSTOM" else name
            options = vars(op.builtinOptions) if op.builtinOptions else {}
            self.nodes.append(Node(name, _keys(op.inputs), _keys(op.outputs) or [""], options))

    def run(self, random: np.random.Generator) -> dict[str, Value]:
        runtime = Interpreter(
            model_content=self.content,
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
            experimental_preserve_all_tensors=True,
        )
        runtime.allocate_tensors()
        for port in runtime.get_input_details():
            runtime.set_tensor(port["index"], graph.probe(random, port["shape"], port["dtype"]))
        runtime.invoke()
        values, used = {}, {key for node in self.nodes for key in (*node.inputs, *node.outputs)}
        for tensor in runtime.get_tensor_details():
            if (key := str(tensor["index"])) in used:
                stored, grid = runtime.get_tensor(int(key)), tensor["quantization_parameters"]
                numbers = grid["scales"], grid["zero_points"], grid["quantized_dimension"]
                quantised = len(grid["scales"]) and stored.dtype.kind != "f"
                values[key] = Value.of(stored, *numbers) if quantised else Value(stored)
        return values


def _keys(tensors: Any) -> list[str]:
    return [str(index) * (index >= 0) for index in np.ravel(tensors).tolist() if index is not None]
