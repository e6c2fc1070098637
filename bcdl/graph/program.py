"""A model as an ordered list of ops. The file, the interpreter and every export read this."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple, TypeVar

from bcdl.graph.ops import Layer, Op, Shape, Softmax
from bcdl.graph.weights import Weights
from bcdl.tasks.task import Task

Layout = Literal["plain", "grey", "channels_last"]
Value = TypeVar("Value")

# Pixels reach a net as x * PIXEL_SCALE + PIXEL_SHIFT, which maps 0..255 to -1..1.
PIXEL_SCALE, PIXEL_SHIFT = 2 / 255, -1.0


def canonical(shape: Shape) -> Shape:
    """The shape that ops give to a tensor of this shape: same channels, same order in memory."""
    if len(shape) < 2:
        return (prod(shape),)
    return (shape[0], prod(shape[1:-1]), shape[-1])


class Column(NamedTuple):
    """A table's column. It is one input, or with `categories` one input of 0 or 1 for each."""

    name: str
    categories: tuple[str, ...] = ()


class Usual(NamedTuple):
    """The values in the data that a model was compressed on. A file keeps them roughly."""

    low: float
    mean: float
    high: float


@dataclass(frozen=True)
class Signature:
    """One example as its owner stores it."""

    shape: Shape
    layout: Layout = "plain"  # "grey" is (H, W), "channels_last" is (H, W, C)
    pixels: bool = False  # values are 0..255
    columns: tuple[Column, ...] = ()  # of a table, in the order of the inputs
    usual: Usual | None = None

    @property
    def feature_names(self) -> tuple[str, ...]:
        """One for each input of a table."""
        return tuple(
            feature
            for name, categories in self.columns
            for feature in [f"{name}={category}" for category in categories] or [name]
        )

    @property
    def net_shape(self) -> Shape:
        """The example as a torch net takes it, channels first."""
        if self.layout == "grey":
            return (1, *self.shape)
        if self.layout == "channels_last":
            return (self.shape[-1], *self.shape[:-1])
        return self.shape


class Node(NamedTuple):
    op: Op
    inputs: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Program:
    """Value 0 is the raw input, channels first, and node i makes value i + 1.

    The last value, reshaped to `output_shape`, is the result. The scaling of pixels is part of
    the nodes, so running a program takes no more than moving the channels to the front.
    """

    signature: Signature
    nodes: tuple[Node, ...]
    output_shape: Shape
    task: Task | None = None  # None if the model came with no data, and nobody said
    keywords: tuple[str, ...] = ()  # the inputs' names, if the model takes them by keyword

    @cached_property
    def shapes(self) -> list[Shape]:
        """The shape of every value."""
        shapes = [canonical(self.signature.net_shape)]
        for op, inputs in self.nodes:
            shapes.append(op.shape(*(shapes[value] for value in inputs)))
        return shapes

    @cached_property
    def last_reader(self) -> dict[int, int]:
        """For each value, the node after which its memory is free."""
        return {value: index for index, node in enumerate(self.nodes) for value in node.inputs}

    @property
    def layers(self) -> dict[int, Layer]:
        """The ops that hold weights, by node."""
        return {index: op for index, (op, _) in enumerate(self.nodes) if isinstance(op, Layer)}

    @property
    def output_names(self) -> tuple[str, ...]:
        """Empty where outputs go by their numbers."""
        return self.task.names if self.task else ()

    @property
    def ends_in_softmax(self) -> bool:
        """Whether the outputs are probabilities already, and no logits."""
        return self.nodes[-1].op == Softmax(log=False)

    def positions(self, index: int) -> int:
        """How often the layer at this node uses each of its weights."""
        return prod(self.shapes[index + 1][1:])

    @property
    def macs(self) -> int:
        """Multiply-adds for one example, counting zeros inside the matrices that remain."""
        return sum(op.weights.values.size * self.positions(i) for i, op in self.layers.items())

    def with_weights(self, weights: Mapping[int, Weights]) -> "Program":
        nodes = list(self.nodes)
        for index, layer in self.layers.items():
            if index in weights:
                nodes[index] = Node(replace(layer, weights=weights[index]), nodes[index].inputs)
        return replace(self, nodes=tuple(nodes))

    def run(self, x: Value, apply: Callable[[int, list[Value]], Value]) -> Value:
        """Passes `x` through the nodes. `apply` gets a node's index and its inputs."""
        values = {0: x}
        for index, node in enumerate(self.nodes):
            values[index + 1] = apply(index, [values[value] for value in node.inputs])
            for value in set(node.inputs):
                if self.last_reader[value] == index:
                    del values[value]
        return values[len(self.nodes)]
