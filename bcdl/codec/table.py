"""A program's structure in the coded stream: everything but its layers' numbers."""

import struct
from collections.abc import Iterable, Sequence
from math import prod
from typing import Any, get_args

import numpy as np

from bcdl.codec.coder import Coder
from bcdl.codec.contexts import code_mask
from bcdl.codec.grids import Grid
from bcdl.codec.numbers import blank
from bcdl.errors import require
from bcdl.graph import limits, ops
from bcdl.graph.limits import within
from bcdl.graph.ops import Mask, Pair, Shape, canonical
from bcdl.graph.ops.base import Fields, Option
from bcdl.graph.program import Layout, Node, Program, Signature
from bcdl.graph.weights import Array, Weights


class _FloatAffine(ops.Affine):
    """How version 1 stored an Affine. Nothing writes it any more."""

    @classmethod
    def stored(cls, fields: Fields, op: ops.Affine | None, x: Shape) -> Any:
        count = x[0] if fields.flag("per channel", None) else 1
        return ops.Affine(*np.array(fields.floats(2 * count, None), np.float32).reshape(2, -1))


# The file stores a position in this list: append only.
OPS: list[type[ops.Op]] = [
    *(ops.Activation, ops.Dense, ops.Conv, ops.Pool, ops.Reshape, ops.Take, ops.Add),
    *(ops.Spread, _FloatAffine, ops.Concat, ops.Softmax, ops.AdaptivePool),
    *(ops.Affine, ops.Multiply, ops.Permute, ops.LayerNorm, ops.GroupNorm, ops.Pad, ops.Crop),
    *(ops.Resize, ops.Join, ops.Subtract, ops.Divide, ops.Input, ops.Output, ops.LogMel),
]


def code(coder: Coder, program: Program | None = None) -> Program:
    """A reader gets a program whose weights have their shapes, but take no memory yet."""
    fields = _Table(coder, program.signature if program else Signature(()))
    count = fields.natural("ops", len(program.nodes) - 1 if program else 0) + 1
    for index in range(within("ops", count, limits.MAX_OPS)):
        fields.node(program.nodes[index] if program else None)
    shape, last = program.output_shape if program else None, fields.shapes[-1]
    output_shape = fields.shape(shape) if coder.flag("reshaped", shape != last) else last
    program = program or Program(fields.signature, tuple(fields.nodes), output_shape)
    limits.check(program)
    return program


class _Table:
    """Codes a signature and then nodes, in either direction, and is the `Fields` of their ops."""

    def __init__(self, coder: Coder, signature: Signature) -> None:
        self.coder = coder
        shape = self.shape(signature.shape)
        layout = self.choice("layout", get_args(Layout), signature.layout)
        fits = {"plain": True, "grey": len(shape) == 2, "channels_last": len(shape) >= 2}
        require(fits[layout], f"the layout {layout} does not fit shape {shape}")
        self.signature = Signature(shape, layout, self.flag("pixels", signature.pixels))
        self.nodes: list[Node] = []
        self.shapes = [canonical(self.signature.net_shape)]
        self.inputs: tuple[int, ...] = ()  # of the node in hand
        self.entries = 0

    def node(self, node: Node | None) -> None:
        """Checks each count before anything is allocated for it."""
        index = len(self.nodes)
        within("channels", self.shapes[-1][0], limits.MAX_CHANNELS)
        within("floats of working memory", prod(self.shapes[-1]), limits.MAX_WORKING_FLOATS)
        kind = self.choice("op", OPS, node and type(node.op))
        count = kind.arity
        if count is None:
            count = self.natural("inputs", node and len(node.inputs) - 1) + 1
        self.inputs = tuple(
            index - self.natural("distance", node and index - node.inputs[i])
            for i in range(within("inputs of one op", count, limits.MAX_OPS))
        )
        require(min(self.inputs, default=0) >= 0, "an op reads a value that does not exist")
        sources = [self.shapes[value] for value in self.inputs]
        op = kind.stored(self, node and node.op, *sources)
        self.nodes.append(Node(op, self.inputs))
        self.shapes.append(op.shape(*sources))
        require(min(self.shapes[-1]) > 0, f"an op makes the empty shape {self.shapes[-1]}")
        self.entries += count + op.cost(*sources).entries
        within("table entries", self.entries, limits.MAX_ENTRIES)

    def flag(self, name: str, value: bool | None) -> bool:
        return self.coder.flag(name, bool(value))

    def natural(self, name: str, value: int | None) -> int:
        return self.coder.natural(name, value or 0)

    def choice(self, name: str, options: Sequence[Option], value: Option | None) -> Option:
        position = self.natural(name, None if value is None else options.index(value))
        require(position < len(options), f"an unknown {name}")
        return options[position]

    def size(self, value: int | None) -> int:
        return within("a size", self.natural("size", value and value - 1) + 1, limits.MAX_CHANNELS)

    def shape(self, value: Shape | None) -> Shape:
        rank = within("axes", self.natural("rank", len(value or ())), limits.MAX_RANK)
        return tuple(map(self.size, value or [1] * rank))

    def pair(self, name: str, value: Sequence[int] | None, least: int = 1) -> Pair:
        given = value or (least, least)
        first = second = self.natural(name, given[0] - least) + least
        if self.flag("unequal", given[0] != given[1]):
            second = self.natural(name, given[1] - least) + least
        within(name, max(first, second), limits.MAX_SIDE)
        return first, second

    def floats(self, count: int, values: Iterable[float] | None) -> tuple[float, ...]:
        given = [0.0] * count if values is None else list(values)[:count]
        codes = (self.coder.raw(32, int.from_bytes(struct.pack(">f", value))) for value in given)
        return tuple(struct.unpack(">f", code.to_bytes(4))[0] for code in codes)

    def series(self, name: str, count: int, values: Array | None) -> Array:
        steps = [0] * count if values is None else np.diff(values, prepend=0).tolist()
        return np.cumsum([self.coder.integer(name, step) for step in steps])

    def mask(self, value: Mask | None, count: int | None = None) -> Mask:
        grid = Grid.whole((count,)) if count else Grid.behind(self.nodes, self.shapes, *self.inputs)
        given = np.zeros(len(grid.positions), bool) if value is None else value
        return code_mask(self.coder, given, grid)

    def weights(self, *shape: int) -> Weights:
        within("weights", prod(shape), limits.MAX_WEIGHTS)
        return blank(shape, shape[0])
