"""A program as one ONNX file, with integer weights. It computes in floats, unless the program was
made for the runtime."""

from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, TensorProto, ValueInfoProto, helper
from onnxruntime import InferenceSession

from bcdl.export.checks import checked
from bcdl.export.footprint import Footprint, metadata, ports, write_for_runtime
from bcdl.export.ort.graphs import HELD, Builder
from bcdl.export.ort.kernels import Held, Layer, filled
from bcdl.graph import ops
from bcdl.graph.ops import Shape
from bcdl.graph.program import Program
from bcdl.graph.weights import Array, Weights, along_channels

OPSET, IR_VERSION = 20, 9  # the first with Gelu

_ACTIVATIONS: dict[ops.ActivationKind, tuple[str, dict[str, Any]]] = {
    "relu": ("Relu", {}),
    "selu": ("Selu", {}),
    "sigmoid": ("Sigmoid", {}),
    "tanh": ("Tanh", {}),
    "gelu": ("Gelu", {}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
    "hardsigmoid": ("HardSigmoid", {"alpha": 1 / 6}),
    "hardswish": ("HardSwish", {}),
    "softplus": ("Softplus", {}),
    "mish": ("Mish", {}),
}
_ARITHMETIC = {"+": "Add", "-": "Sub", "*": "Mul", "/": "Div"}


def write(program: Program, folder: Path, allow_worse: bool = False) -> Footprint:
    """Writes `model.onnx`, from "input" to "logits", for any batch size."""
    content, (inputs, outputs) = model_of(program).SerializeToString(), ports(program)

    def run(batches: list[Array]) -> list[Array]:
        session = InferenceSession(content, providers=["CPUExecutionProvider"])
        return session.run(list(outputs), dict(zip(inputs, batches, strict=True)))

    check = checked(program, "ONNX model, run by onnxruntime,", run, allow_worse)
    return write_for_runtime(program, folder / "model.onnx", content, check)


def model_of(program: Program) -> ModelProto:
    signature, graph = program.signature, _Graph()
    inputs, outputs = ports(program)
    if program.runtime_bits and len(program.keywords) == len(inputs):
        inputs = dict(zip(program.keywords, inputs.values(), strict=True))
    x, *others = inputs
    if signature.layout == "channels_last":
        rank = len(signature.shape)
        x = graph.node("Transpose", x, perm=[0, rank, *range(1, rank)])

    # OpenVINO moves an activation ahead of its max pool, which is wrong for one that is not
    # monotonic, such as SiLU. An op that changes nothing keeps them apart.
    activations = (op for op, _ in program.nodes if isinstance(op, ops.Activation))
    dips = any((np.diff(op.apply(np.arange(-4.0, 1))) < 0).any() for op in activations)

    def apply(index: int, xs: list[str]) -> str:
        op, sources = program.nodes[index]
        y = graph.apply(op, program.shapes[sources[0]] if sources else (), *xs)
        if dips and isinstance(op, ops.Pool) and op.kind == "max":
            y = graph.node("Max", y, graph.floats(np.finfo(np.float32).min))
        values.append(y)
        return y

    values = [graph.reshape(x, program.shapes[0])]
    results = program.run([values[0], *others], apply)
    for result, (name, shape) in zip(results, outputs.items(), strict=True):
        graph.reshape(result, shape)
        graph.nodes[-1].output[0] = name
    declared = _declared(inputs), _declared(outputs)
    template = helper.make_model(
        helper.make_graph(graph.nodes, "model", *declared),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
    )
    bits = program.runtime_bits
    ranges = dict(zip(values, program.ranges, strict=False)) if bits and not others else {}
    model = filled(template, Held(graph.layers, graph.constants, ranges, bits))
    helper.set_model_props(model, metadata(program))
    return model


def _declared(shapes: dict[str, Shape]) -> list[ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", *shape])
        for name, shape in shapes.items()
    ]


class _Graph(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.layers: dict[str, Layer] = {}

    def reshape(self, x: str, shape: Shape) -> str:
        return self.node("Reshape", x, self.integers([0, *shape]))  # 0 keeps the batch size

    def apply(self, op: ops.Op, shape: Shape, x: str, *others: str) -> str:
        """One op, whose first input has this shape."""
        match op:
            case ops.Dense():
                return self.node("Gemm", x, *self.parameters(op.weights), transB=1)
            case ops.Conv():
                (top, bottom), (left, right) = op.padding
                return self.node(
                    "Conv",
                    x,
                    *self.parameters(op.weights),
                    kernel_shape=op.weights.values.shape[2:],
                    strides=op.stride,
                    pads=[top, left, bottom, right],
                    dilations=op.dilation,
                    group=op.groups,
                )
            case ops.Pool():
                return self.pool(op, shape, x)
            case ops.AdaptivePool():
                return self.adaptive_pool(op, shape, x)
            case ops.Activation():
                return self.activate(op, x)
            case ops.Softmax():
                return self.node("LogSoftmax" if op.log else "Softmax", x, axis=1)
            case ops.Affine():
                x = self.node("Mul", x, self.floats(along_channels(op.scale, len(shape))))
                return self.node("Add", x, self.floats(along_channels(op.shift, len(shape))))
            case ops.LayerNorm():
                return self.standardise(x, 1, op.eps)
            case ops.GroupNorm():
                x = self.reshape(x, (shape[0] // op.width, op.width * prod(shape[1:])))
                return self.reshape(self.standardise(x, 2, op.eps), shape)
            case ops.Resampling():
                return self.resample(op, shape, x)
            case ops.Reshape() | ops.Port():
                return self.reshape(x, op.target)
            case ops.Permute():
                x = self.node("Transpose", self.reshape(x, op.split), perm=op.batched_order)
                return self.reshape(x, op.target)
            case ops.Take():
                return self.select(x, shape, np.flatnonzero(op.mask))
            case ops.Spread():
                # Channel 0 becomes zeros, and every empty place reads it. Pad lists all axes,
                # because onnxruntime misreads its `axes` input next to a Transpose.
                x = self.node("Pad", x, self.integers([0, 1, *[0] * 2 * len(shape)]))
                return self.select(x, shape, np.cumsum(op.mask) * op.mask)
            case ops.Arithmetic():
                return self.node(_ARITHMETIC[op.symbol], x, *others)
            case ops.Join():
                return self.node("Concat", x, *others, axis=2 + op.axis)
            case ops.Concat():
                return self.node("Concat", x, *others, axis=1)
            case ops.LogMel():
                return self.log_mel(op, shape, x)
        raise NotImplementedError(op)

    def parameters(self, weights: Weights) -> tuple[str, str]:
        self.layers[name := f"{HELD}{len(self.layers)}"] = Layer(weights)
        return name, self.floats(weights.bias)

    def gather(self, x: str, positions: ArrayLike, axis: int) -> str:
        return self.node("Gather", x, self.constant(np.asarray(positions, np.int32)), axis=axis)

    def select(self, x: str, shape: Shape, channels: Array) -> str:
        if len(shape) > 1:
            return self.gather(x, channels, axis=1)
        # onnxruntime is several times faster at gathering whole rows than single floats.
        rows = self.gather(self.node("Transpose", x, perm=[1, 0]), channels, axis=0)
        return self.node("Transpose", rows, perm=[1, 0])

    def activate(self, op: ops.Activation, x: str) -> str:
        match op.kind:
            case "clip":
                return self.node("Clip", x, *map(self.floats, op.settings))
            case "leaky_relu":
                return self.node("LeakyRelu", x, alpha=float(op.settings[0]))
            case "elu":
                return self.node("Elu", x, alpha=float(op.settings[0]))
            case "silu":
                return self.node("Mul", x, self.node("Sigmoid", x))
        kind, attributes = _ACTIVATIONS[op.kind]
        return self.node(kind, x, **attributes)

    def standardise(self, x: str, axis: int, eps: float) -> str:
        axes = self.integers([axis])
        x = self.node("Sub", x, self.node("ReduceMean", x, axes))
        variance = self.node("ReduceMean", self.node("Mul", x, x), axes)
        return self.node("Div", x, self.node("Sqrt", self.node("Add", variance, self.floats(eps))))

    def log_mel(self, op: ops.LogMel, shape: Shape, x: str) -> str:
        framing = self.integers(op.hop), self.floats(op.window), self.integers(op.frame)
        x = self.node("STFT", self.reshape(x, (*shape, 1)), *framing, onesided=1)
        x = self.node("ReduceSumSquare", x, self.integers([3]), keepdims=0)
        x = self.node("MatMul", x, self.floats(op.members * 2.0**-op.floor))
        x = self.node("Log", self.node("Max", x, self.floats(1)))
        x = self.node("Transpose", self.node("Div", x, self.floats(np.log(2))), perm=[0, 2, 1])
        return self.reshape(x, op.shape(shape))

    def resample(self, op: ops.Resampling, shape: Shape, x: str) -> str:
        """Gathers, because runtimes differ from torch on where Resize puts a tie."""
        for axis, (low, high, share) in op.passes(shape).items():
            if low.min() < 0:  # position -1 is then the fill
                margin = self.integers(np.arange(8) == 6 + axis)
                x = self.node("Pad", x, margin, self.floats(op.fill))
            whole, x = x, self.gather(x, low, axis=2 + axis)
            if share.any():
                rise = self.node("Sub", self.gather(whole, high, axis=2 + axis), x)
                shares = self.floats(share if axis else share[:, None])
                x = self.node("Add", x, self.node("Mul", rise, shares))
        return x

    def pool(self, op: ops.Pool, shape: Shape, x: str) -> str:
        # Runtimes differ from torch on ceil_mode, so the last window's overhang becomes padding.
        windows = [op.windows(axis, shape[1 + axis]) for axis in (0, 1)]
        axes = zip(windows, op.stride, op.kernel, op.padding, shape[1:], strict=True)
        after = [max(0, (len(w) - 1) * stride + k - pad - n) for w, stride, k, pad, n in axes]
        kind = "MaxPool" if op.kind == "max" else "AveragePool"
        x = self.node(
            kind, x, kernel_shape=op.kernel, strides=op.stride, pads=[*op.padding, *after]
        )
        # AveragePool has divided by the positions inside the input.
        rows, columns = ((stop - start) / n for start, stop, n in map(np.transpose, windows))
        if op.kind == "average" and min(*rows, *columns) < 1:
            x = self.node("Mul", x, self.floats(np.outer(rows, columns)))
        return x

    def adaptive_pool(self, op: ops.AdaptivePool, shape: Shape, x: str) -> str:
        """ONNX has no such op. Along each axis, gathers the windows and reduces them."""
        if op.kind == "average" and op.shape(shape)[1:] == (1, 1):
            return self.node("GlobalAveragePool", x)
        for axis in (0, 1):
            start, stop, divisor = op.windows(axis, shape[1 + axis]).T[..., None]
            positions = start + np.arange(divisor.max())
            # A short window repeats its last position, with no share in the average.
            x = self.gather(x, np.minimum(positions, stop - 1), axis=2 + axis)
            if op.kind == "average":
                shares = (positions < stop) / divisor
                x = self.node("Mul", x, self.floats(shares if axis else shares[..., None]))
            kind = "ReduceMax" if op.kind == "max" else "ReduceSum"
            x = self.node(kind, x, self.integers([3 + axis]), keepdims=0)
        return x
