"""Fills a template with a file's weights, so that ONNX Runtime computes with the very integers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from bcdl import __version__
from bcdl.codec import RUNTIME_LIMIT
from bcdl.export.footprint import narrowest
from bcdl.export.ort.graphs import HELD, Builder, Links, needed, options
from bcdl.graph.program import Range
from bcdl.graph.weights import Array, Weights

_RUNTIME = "com.microsoft"
_NIBBLE, _BLOCK = 7, 32  # the largest integer of the 4-bit form, and the columns of its blocks


class Layer(NamedTuple):
    weights: Weights
    transposed: bool = False  # the graph has its inputs on the first axis


class Held(NamedTuple):
    """What a template takes, by its names for them."""

    layers: Mapping[str, Layer]
    exact: Mapping[str, Array]
    ranges: Mapping[str, Range]  # of the tensors around convolutions
    bits: int  # 8 or 4; with 0 it computes in floats


def filled(template: ModelProto, held: Held) -> ModelProto:
    graph, outputs = template.graph, [each.name for each in template.graph.output]
    made = _Kernels(template, held)
    for node in graph.node:
        made.take(node)
    nodes, wanted = needed(made.nodes, outputs)
    made.nodes, made.prefix = [], "floats:"
    for name in (name for name in held.layers if name in wanted):  # no kernel takes these
        made.in_floats(name)
    nodes, wanted = needed(made.nodes + nodes, outputs)
    inputs = [each for each in graph.input if not each.name.startswith(HELD)]
    model = helper.make_model(
        helper.make_graph(nodes, "model", inputs, graph.output),
        opset_imports=template.opset_import,
        ir_version=template.ir_version,
        producer_name="bcdl",
        producer_version=__version__,
    )
    model.graph.initializer.extend(made.initializers(x for x in made.constants if x in wanted))
    # ONNX Runtime fuses ops only where it knows their shapes.
    results = {name for node in nodes for name in node.output}
    model.graph.value_info.extend(each for each in graph.value_info if each.name in results)
    if any(node.domain for node in nodes):
        model.opset_import.append(helper.make_opsetid(_RUNTIME, 1))
    return model


def around_filters(template: ModelProto) -> dict[str, str]:
    """The tensors that are bytes where convolutions compute in integers. Each comes with the one
    whose range it takes. ONNX Runtime fuses an op between such tensors into an integer kernel."""
    links, found = Links(template), dict[str, str]()
    for node in template.graph.node:
        kind, result = node.op_type, node.output[0]
        between = bool(node.input) and all(name in found for name in node.input)
        if kind == "Conv" and node.input[1].startswith(HELD):
            found.setdefault(node.input[0], node.input[0])
        elif kind == "MaxPool" and between:
            found[result] = found[node.input[0]]
            continue
        elif kind not in ("Add", "GlobalAveragePool") or not between:
            continue
        for kinds in ("BatchNormalization",), ("Relu", "Clip"):
            if following := links.only(result, *kinds):
                result = following.output[0]
        found[result] = result
    return found


class _Kernels(Builder):
    def __init__(self, template: ModelProto, held: Held) -> None:
        super().__init__("integer:")
        self.held, self.layers, self.links = held, dict(held.layers), Links(template)
        self.constants |= {x.name: numpy_helper.to_array(x) for x in template.graph.initializer}
        self.constants |= held.exact
        self.merged: set[str] = set()  # results of the nodes that an earlier kernel took in
        self.shared: dict[tuple[str, bytes], str] = {}
        around = around_filters(template) if held.ranges else {}
        self.ranges = {name: held.ranges[x] for name, x in around.items() if x in held.ranges}
        self.rounded: dict[str, str] = {}

    def take(self, node: NodeProto) -> None:
        kind, (first, second) = node.op_type, [*node.input, "", ""][:2]
        if node.output[0] in self.merged:
            return
        if kind == "Transpose" and first in self.layers and options(node).get("perm") == [1, 0]:
            self.layers[node.output[0]] = Layer(self.layers[first][0], not self.layers[first][1])
        if self.held.bits and (
            (kind in ("MatMul", "Gemm") and second in self.layers and self.product(node))
            or (kind == "Gather" and first in self.layers and self.lookup(node))
            or (kind == "Conv" and second in self.layers and self.filter(node))
        ):
            return
        self.copy(node, [self.in_bytes(name) for name in node.input], list(node.output))

    def copy(self, node: NodeProto, inputs: list[str], outputs: list[str]) -> None:
        self.nodes.append(helper.make_node(node.op_type, inputs, outputs))
        self.nodes[-1].attribute.extend(node.attribute)

    def in_floats(self, name: str) -> None:
        # onnxruntime folds Cast and Mul into a constant when it loads the file. It keeps
        # DequantizeLinear, and would run that on every call. OpenVINO takes a Cast of bytes
        # straight to floats as leave to quantise the activations too.
        weights, transposed = self.layers[name]
        steps = weights.spread(weights.step)
        values, steps = (x.swapaxes(0, transposed) for x in (weights.values, steps))
        x = self.constant(narrowest(values))
        for kind in (TensorProto.INT32, TensorProto.FLOAT):
            x = self.node("Cast", x, to=kind)
        self.node("Mul", x, self.floats(steps), to_be=name)

    def product(self, node: NodeProto) -> bool:
        """Its input is rounded to bytes at each call, by the range that it then has."""
        (weights, transposed), given = self.layers[node.input[1]], options(node)
        values = weights.values
        steps, plain = _steps(weights, values), {"alpha": 1, "beta": 1, "transA": 0}
        fits = values.ndim == 2 and transposed != bool(given.get("transB"))
        if not (fits and steps and all(given.get(key, x) == x for key, x in plain.items())):
            return False
        result, biases, rows = node.output[0], list(node.input[2:]), len(values)
        add = self.links.only(result, "Add") if not biases else None
        added = [name for name in (add.input if add else biases) if name != result]
        if (
            len(added) == 1
            and added[0] in self.constants
            and self.constants[added[0]].shape == (rows,)
        ):
            biases, result = added, add.output[0] if add else result
            self.merged.add(result)
        elif biases:
            return False
        x, (row_steps, column_steps) = self.in_bytes(node.input[0]), steps
        if (column_steps != 1).any():
            key = x, column_steps.tobytes()  # a query, a key and a value read the same
            x = self.shared[key] = self.shared.get(key) or self.node(
                "Mul", x, self.floats(column_steps)
            )
        if self.held.bits == 4 and np.abs(values).max() <= _NIBBLE:
            self.in_nibbles(x, values, row_steps, biases, result)
        else:
            inputs = x, self.constant(values.T.astype(np.int8)), self.floats(row_steps)
            self.node("DynamicQuantizeMatMul", *inputs, "", *biases, to_be=result, domain=_RUNTIME)
        return True

    def in_nibbles(self, x: str, values: Array, steps: Array, biases: list[str], y: str) -> None:
        rows, columns = values.shape
        blocks = np.pad(values, ((0, 0), (0, -columns % _BLOCK))).reshape(rows, -1, _BLOCK)
        packed = self.constant(_packed(blocks + _NIBBLE + 1))
        inputs = x, packed, self.floats(steps[:, None].repeat(blocks.shape[1], 1)), "", "", *biases
        form: Any = {"K": columns, "N": rows, "bits": 4, "block_size": _BLOCK, "accuracy_level": 4}
        self.node("MatMulNBits", *inputs, to_be=y, domain=_RUNTIME, **form)

    def lookup(self, node: NodeProto) -> bool:
        """Only the rows that are read become floats."""
        (weights, transposed), places = self.layers[node.input[0]], node.input[1]
        steps = _steps(weights, values := weights.values)
        if transposed or options(node).get("axis", 0) or values.ndim != 2 or not steps:
            return False
        if self.held.bits == 4 and np.abs(values).max() <= _NIBBLE and not values.shape[1] % 2:
            side = max(16, 1 << (values.shape[1] - 1).bit_length())  # so that a row is one block
            inputs = (
                self.constant(_packed(values + _NIBBLE + 1)),
                places,
                self.floats(steps[0][:, None]),
            )
            form: Any = {"bits": 4, "block_size": side, "gather_axis": 0, "quantize_axis": 1}
            x = self.node("GatherBlockQuantized", *inputs, domain=_RUNTIME, **form)
        else:
            x = self.node("Gather", self.constant(values.astype(np.int8)), places)
            x = self.node("Cast", x, to=TensorProto.FLOAT)
            x = self.node("Mul", x, self.node("Gather", self.floats(steps[0][:, None]), places))
        if (steps[1] != 1).any():
            x = self.node("Mul", x, self.floats(steps[1]))
        self.node("Identity", x, to_be=node.output[0])
        return True

    def filter(self, node: NodeProto) -> bool:
        """A BatchNorm behind it goes into each row's step and bias."""
        (weights, transposed), x, result = self.layers[node.input[1]], node.input[0], node.output[0]
        values = weights.values
        steps, norm = _steps(weights, values), self.links.only(result, "BatchNormalization")
        others = [*node.input[2:], *(norm.input[1:] if norm else ())]
        known = x in self.ranges and all(name in self.constants for name in others)
        if transposed or not (known and steps) or (steps[1] != 1).any():
            return False
        gains, bias = steps[0], self.constants[others[0]] if node.input[2:] else 0 * steps[0]
        if norm:
            scale, shift, mean, variance = (self.constants[name] for name in norm.input[1:])
            scale = scale / np.sqrt(variance + options(norm).get("epsilon", 1e-5))
            gains, bias, result = gains * scale, (bias - mean) * scale + shift, norm.output[0]
            self.merged.add(result)
        # A filter that is so faint that its bias would overflow is as good as none.
        unit = _cells(self.ranges[x])[0]
        least = np.maximum(np.abs(bias) / unit / 2**30, 1e-30)
        signs, gains = np.sign(gains) * (np.abs(gains) >= least), np.maximum(np.abs(gains), least)
        values = (values.T * signs).T.astype(np.int8)

        def real(integers: Array, steps: Array) -> str:
            inputs = self.floats(steps), self.constant(np.zeros(len(steps), integers.dtype))
            return self.node("DequantizeLinear", self.constant(integers), *inputs, axis=0)

        whole = np.rint(bias / (gains * unit)).astype(np.int32)
        self.copy(
            node, [self.in_bytes(x), real(values, gains), real(whole, gains * unit)], [result]
        )
        return True

    def in_bytes(self, name: str) -> str:
        """The tensor as it is, unless it has a range to be rounded to."""
        if name in self.ranges and name not in self.rounded:
            step, zero = _cells(self.ranges[name])
            cells = self.floats(step), self.constant(np.array(zero, np.uint8))
            whole = self.node("QuantizeLinear", name, *cells)
            self.rounded[name] = self.node("DequantizeLinear", whole, *cells)
        return self.rounded.get(name, name)


def _steps(weights: Weights, values: Array) -> tuple[Array, Array] | None:
    """Of each row and of each column. None if the weights do not suit an integer kernel."""
    rows, steps = len(values), weights.step.reshape(len(weights.step), -1)
    down, across = steps[:, 0], steps[0] / steps[0, 0]
    if np.abs(values).max() > RUNTIME_LIMIT or (np.outer(down, across) != steps).any():
        return None
    return np.broadcast_to(down, rows), across.repeat(weights.block[1])


def _packed(nibbles: Array) -> Array:
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).astype(np.uint8)


def _cells(reach: Range) -> tuple[np.float32, int]:
    """The step of bytes that span it, and the byte that is 0."""
    low, high = min(reach.low, 0), max(reach.high, 0)
    step = (high - low) / 255 or 1
    return np.float32(step), round(-low / step)
