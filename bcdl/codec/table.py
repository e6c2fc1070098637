"""A program's structure in the coded stream: everything but its layers' numbers."""

import struct
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, get_args

import numpy as np

from bcdl.codec.coder import Coder, Decoder, Encoder
from bcdl.codec.contexts import Grid, code_mask
from bcdl.errors import require
from bcdl.graph import limits, ops
from bcdl.graph.limits import within
from bcdl.graph.ops import Pair, Shape
from bcdl.graph.program import Layout, Node, Program, Signature, canonical
from bcdl.graph.weights import QuantisedWeights, Weights

# The file stores a position in each of these lists: append only.
_OPS = [
    *(ops.Activation, ops.Dense, ops.Conv, ops.Pool, ops.Reshape, ops.Take, ops.Add),
    *(ops.Spread, ops.Affine, ops.Concat, ops.Softmax, ops.AdaptivePool),
]
_LAYOUTS, _ACTIVATIONS, _POOLS = map(get_args, (Layout, ops.ActivationKind, ops.PoolKind))
_CONSTANTS = {"clip": 2, "leaky_relu": 1, "elu": 1}


def write(coder: Encoder, program: Program) -> None:
    signature = program.signature
    _input(coder, signature)
    coder.natural("ops", len(program.nodes) - 1)
    for index, (op, inputs) in enumerate(program.nodes):
        _choice(coder, "op", _OPS, type(op))
        if isinstance(op, ops.Concat):
            coder.natural("inputs", len(inputs) - 1)
        for value in inputs:
            coder.natural("distance", index - value)
        _write_op(coder, op, program, inputs[0])
    if coder.flag("reshaped", program.output_shape != program.shapes[-1]):
        _shape(coder, program.output_shape)


def read(coder: Decoder) -> Program:
    """The program, with weights that have their shapes but take no memory yet."""
    signature = _input(coder, Signature(()))
    nodes: list[Node] = []
    shapes, entries = [canonical(signature.net_shape)], 0
    for index in range(within("ops", coder.natural("ops") + 1, limits.MAX_OPS)):
        within("channels", shapes[-1][0], limits.MAX_CHANNELS)
        within("floats of working memory", prod(shapes[-1]), limits.MAX_WORKING_FLOATS)
        kind = _choice(coder, "op", _OPS)
        count = coder.natural("inputs") + 1 if kind is ops.Concat else 1 + (kind is ops.Add)
        within("inputs of one op", count, limits.MAX_OPS)
        inputs = tuple(index - coder.natural("distance") for _ in range(count))
        require(min(inputs) >= 0, "an op reads a value that does not exist")
        op = _read_op(coder, kind, nodes, shapes, inputs[0])
        shapes.append(op.shape(*(shapes[value] for value in inputs)))
        require(min(shapes[-1]) > 0, f"an op makes the empty shape {shapes[-1]}")
        nodes.append(Node(op, inputs))
        entries += limits.entries(nodes[-1], shapes[-1])
        within("table entries", entries, limits.MAX_ENTRIES)
    output_shape = _shape(coder) if coder.flag("reshaped") else shapes[-1]
    return Program(signature, tuple(nodes), output_shape)


def _input(coder: Coder, signature: Signature) -> Signature:
    shape = _shape(coder, signature.shape)
    layout = _choice(coder, "layout", _LAYOUTS, signature.layout)
    fits = {"plain": True, "grey": len(shape) == 2, "channels_last": len(shape) >= 2}
    require(fits[layout], f"the layout {layout} does not fit shape {shape}")
    return Signature(shape, layout, coder.flag("pixels", signature.pixels))


def _write_op(coder: Encoder, op: ops.Op, program: Program, source: int) -> None:
    match op:
        case ops.Dense():
            _size(coder, len(op.weights.values))
        case ops.Conv():
            outputs, _, height, width = op.weights.values.shape
            _size(coder, outputs)
            _pair(coder, "kernel", (height, width))
            _pair(coder, "stride", op.stride)
            for padding in op.padding:
                _pair(coder, "padding", padding, least=0)
            _pair(coder, "dilation", op.dilation)
            coder.natural("groups", op.groups - 1)
        case ops.Pool():
            _choice(coder, "pool", _POOLS, op.kind)
            _pair(coder, "window", op.kernel)
            _pair(coder, "window", op.stride)
            _pair(coder, "padding", op.padding, least=0)
            coder.flag("pool option", op.ceil_mode)
            coder.flag("pool option", op.count_padding)
        case ops.AdaptivePool():
            _choice(coder, "pool", _POOLS, op.kind)
            _pair(coder, "window", op.size)
        case ops.Activation():
            _choice(coder, "activation", _ACTIVATIONS, op.kind)
            _floats(coder, op.constants)
        case ops.Softmax():
            coder.flag("log", op.log)
        case ops.Affine():
            coder.flag("per channel", len(op.scale) > 1)
            _floats(coder, [*op.scale, *op.shift])
        case ops.Reshape():
            if coder.flag("map", len(op.target) == 3):
                _size(coder, op.target[0])
                _size(coder, op.target[1])
        case ops.Take():
            code_mask(coder, op.mask, Grid.behind(program.nodes, program.shapes, source))
        case ops.Spread():
            code_mask(coder, op.mask, Grid.whole((_size(coder, len(op.mask)),)))


def _read_op(
    coder: Decoder, kind: type, nodes: list[Node], shapes: list[Shape], source: int
) -> ops.Op:
    channels = shapes[source][0]
    match kind:
        case ops.Dense:
            return ops.Dense(_placeholder(_size(coder), channels))
        case ops.Conv:
            outputs, kernel, stride = _size(coder), _pair(coder, "kernel"), _pair(coder, "stride")
            padding = _pair(coder, "padding", least=0), _pair(coder, "padding", least=0)
            dilation, groups = _pair(coder, "dilation"), coder.natural("groups") + 1
            weights = _placeholder(outputs, channels // groups, *kernel)
            return ops.Conv(weights, stride, padding, dilation, groups)
        case ops.Pool:
            pool = _choice(coder, "pool", _POOLS)
            kernel, stride = _pair(coder, "window"), _pair(coder, "window")
            margin = _pair(coder, "padding", least=0)
            options = coder.flag("pool option"), coder.flag("pool option")
            return ops.Pool(pool, kernel, stride, margin, *options)
        case ops.AdaptivePool:
            return ops.AdaptivePool(_choice(coder, "pool", _POOLS), _pair(coder, "window"))
        case ops.Activation:
            name = _choice(coder, "activation", _ACTIVATIONS)
            constants = _floats(coder, [0] * _CONSTANTS.get(name, 0))
            require(name != "clip" or constants[0] <= constants[1], "a clip's range is empty")
            return ops.Activation(name, constants)
        case ops.Softmax:
            return ops.Softmax(coder.flag("log"))
        case ops.Affine:
            count = channels if coder.flag("per channel") else 1
            return ops.Affine(*np.array(_floats(coder, [0] * 2 * count), np.float32).reshape(2, -1))
        case ops.Reshape:
            leading = (_size(coder), _size(coder)) if coder.flag("map") else ()
            return ops.Reshape((*leading, prod(shapes[source]) // prod(leading)))
        case ops.Take:
            grid = Grid.behind(nodes, shapes, source)
            return ops.Take(code_mask(coder, np.zeros(channels, bool), grid))
        case ops.Spread:
            count = _size(coder)
            return ops.Spread(code_mask(coder, np.zeros(count, bool), Grid.whole((count,))))
    return kind()


def _placeholder(*shape: int) -> Weights:
    within("weights", prod(shape), limits.MAX_WEIGHTS)
    zero = np.zeros(1, np.float32)
    return QuantisedWeights(
        np.broadcast_to(np.int32(0), shape), zero, np.broadcast_to(zero, shape[:1])
    )


def _choice(coder: Coder, name: str, options: Sequence[Any], value: Any = None) -> Any:
    position = coder.natural(name, 0 if value is None else options.index(value))
    require(position < len(options), f"an unknown {name}")
    return options[position]


def _size(coder: Coder, value: int = 1) -> int:
    return within("a size", coder.natural("size", value - 1) + 1, limits.MAX_CHANNELS)


def _shape(coder: Coder, shape: Shape = ()) -> Shape:
    rank = within("axes", coder.natural("rank", len(shape)), limits.MAX_RANK)
    return tuple(_size(coder, size) for size in shape or [1] * rank)


def _pair(coder: Coder, name: str, pair: Pair = (1, 1), least: int = 1) -> Pair:
    first = second = coder.natural(name, pair[0] - least) + least
    if coder.flag("unequal", pair[0] != pair[1]):
        second = coder.natural(name, pair[1] - least) + least
    within(name, max(first, second), limits.MAX_SIDE)
    return first, second


def _floats(coder: Coder, values: Iterable[float]) -> tuple[float, ...]:
    codes = (coder.raw(32, int.from_bytes(struct.pack(">f", value))) for value in values)
    return tuple(struct.unpack(">f", code.to_bytes(4))[0] for code in codes)
