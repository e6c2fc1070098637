"""A model as an ordered list of ops. The file, the interpreter and every export read this."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from bcdl.errors import require
from bcdl.graph import ops
from bcdl.graph.build import Build, Optimize, check_optimize
from bcdl.graph.ops import Layer, Op, Shape, canonical
from bcdl.graph.weights import Array, Weights
from bcdl.tasks.task import Task

Layout = Literal["plain", "grey", "channels_last"]
Value = TypeVar("Value")

# By default pixels reach a net as x * PIXEL_SCALE + PIXEL_SHIFT, which maps 0..255 to -1..1.
PIXEL_SCALE, PIXEL_SHIFT = 2 / 255, -1.0


class Column(NamedTuple):
    """A table's column. It is one input, or with `categories` one input of 0 or 1 for each."""

    name: str
    categories: tuple[str, ...] = ()


class Usual(NamedTuple):
    """The values in the data that a model was compressed on. A file keeps them roughly."""

    low: float
    mean: float
    high: float


class Range(NamedTuple):
    """What a value reached on some data. It always holds 0."""

    low: float
    high: float


class Extent(NamedTuple):
    """A channel lay within `reach` of `centre`. The reach is a power of two, and the centre a
    multiple of half of it."""

    centre: float
    reach: float


class Cutting(NamedTuple):
    """What its owner said of where the recordings of a log end."""

    groups: tuple[str, ...] = ()  # columns
    pause: float = 0  # the longest step of the clock, if it was given


@dataclass(frozen=True)
class Signature:
    """One example as its owner stores it."""

    shape: Shape
    layout: Layout = "plain"  # "grey" is (H, W), "channels_last" is (H, W, C)
    pixels: bool = False  # values are 0..255
    columns: tuple[Column, ...] = ()  # of a table, in the order of the inputs
    usual: Usual | None = None
    rate: int = 0  # samples a second, if the values are the 16-bit samples of a sound
    cutting: Cutting = field(default=Cutting())
    # The scale and shift with which pixels reach a net: one pair, or one for each channel. A file
    # holds them in its nodes.
    scaling: tuple[tuple[float, float], ...] = field(
        default=((PIXEL_SCALE, PIXEL_SHIFT),), compare=False
    )

    @property
    def feature_names(self) -> tuple[str, ...]:
        """One for each input of a table."""
        return tuple(
            feature
            for name, categories in self.columns
            for feature in [f"{name}={category}" for category in categories] or [name]
        )

    @property
    def window(self) -> int:
        """The rows in one example of a log, which has a channel for each feature. Else 0."""
        return self.shape[1] if self.columns and len(self.shape) == 2 else 0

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
    `Input` and `Output` nodes mark any further inputs and results.
    """

    signature: Signature
    nodes: tuple[Node, ...]
    output_shape: Shape
    task: Task | None = None  # None if the model came with no data, and nobody said
    keywords: tuple[str, ...] = ()  # the inputs' names, if the model takes them by keyword
    ranges: tuple[Range, ...] = ()  # of every value, if they were measured for integer C
    # With those, where one range about 0 does not describe the input:
    byte_range: tuple[float, float] | None = None  # what the bytes 0 and 255 become, if it is bytes
    extents: tuple[Extent, ...] = ()  # of each channel of the `entry`, if they are offset or unlike
    runtime_bits: int = 0  # 4 or 8, if it was made for ONNX Runtime's integer kernels
    build: Build = field(default=Build())

    @cached_property
    def shapes(self) -> list[Shape]:
        """The shape of every value."""
        shapes = [canonical(self.signature.net_shape)]
        for op, inputs in self.nodes:
            shapes.append(op.shape(*(shapes[value] for value in inputs)))
        return shapes

    def sources(self, index: int) -> list[Shape]:
        """The shapes that a node reads."""
        return [self.shapes[value] for value in self.nodes[index].inputs]

    def ports(self, kind: type[ops.Port]) -> dict[int, Shape]:
        """The shapes of the further inputs, or outputs, by node."""
        return {i: op.outside for i, (op, _) in enumerate(self.nodes) if isinstance(op, kind)}

    @cached_property
    def input_shapes(self) -> tuple[Shape, ...]:
        return (self.signature.shape, *self.ports(ops.Input).values())

    @cached_property
    def output_shapes(self) -> tuple[Shape, ...]:
        return (self.output_shape, *self.ports(ops.Output).values())

    @cached_property
    def readers(self) -> Counter[int]:
        """How often each value is read."""
        return Counter(value for node in self.nodes for value in node.inputs)

    @cached_property
    def entry(self) -> int:
        """The value that the input becomes while it is only moved, picked from and scaled."""
        simple = ops.Affine | ops.Take | ops.Reshape | ops.Permute | ops.Crop
        for value, (op, inputs) in enumerate(self.nodes):
            if inputs != (value,) or self.readers[value] > 1 or not isinstance(op, simple):
                return value
        return len(self.nodes)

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
        """Whether the first output is probabilities already, and no logits."""
        return self._last_step == ops.Softmax(log=False)

    @property
    def ends_in_sigmoid(self) -> bool:
        return self._last_step == ops.Activation("sigmoid")

    @property
    def _last_step(self) -> Op:
        """The op that computes the first output, which others may then rearrange."""
        op, inputs = self.nodes[-1]
        while isinstance(op, ops.Reshape | ops.Permute) and inputs[0]:
            op, inputs = self.nodes[inputs[0] - 1]
        return op

    def positions(self, index: int) -> int:
        """How often the layer at this node uses each of its weights."""
        return prod(self.shapes[index + 1][1:])

    @property
    def macs(self) -> int:
        """Multiply-adds for one example, counting zeros inside the matrices that remain."""
        return sum(op.weights.values.size * self.positions(i) for i, op in self.layers.items())

    @property
    def nonzero_macs(self) -> int:
        """Those with a nonzero weight, which are all that integer C spends time on."""
        layers = self.layers.items()
        return sum(int(np.count_nonzero(op.weights.values)) * self.positions(i) for i, op in layers)

    def with_weights(self, weights: Mapping[int, Weights]) -> "Program":
        nodes = list(self.nodes)
        for index, layer in self.layers.items():
            if index in weights:
                nodes[index] = Node(replace(layer, weights=weights[index]), nodes[index].inputs)
        return replace(self, nodes=tuple(nodes))

    def optimized(self, optimize: Optimize | None) -> "Program":
        """None keeps its own choice."""
        check_optimize(optimize)
        return replace(self, build=self.build._replace(optimize=optimize or self.build.optimize))

    def entering(self, batch: Array) -> Array:
        """Value 0, for a batch of the first input."""
        if self.signature.layout == "channels_last":
            batch = np.moveaxis(batch.reshape(len(batch), *self.signature.shape), -1, 1)
        return batch.reshape(len(batch), *self.shapes[0])

    def check_batches(self, given: Sequence[Shape]) -> None:
        """Each example may also be flat, or have extra axes of size 1."""
        count = len(self.input_shapes)
        require(
            len(given) == count,
            f"This model takes {count} input{'s' * (count > 1)}, not {len(given)}. "
            f"One example has the shapes {', '.join(map(str, self.input_shapes))}.",
        )
        for number, (batch, shape) in enumerate(zip(given, self.input_shapes, strict=True), 1):
            sides = [n for n in batch[1:] if n != 1]
            require(
                batch and sides in ([n for n in shape if n != 1], [prod(shape)]),
                f"This model takes a batch of shape ({', '.join(map(str, ('N', *shape)))})"
                f"{f' as input {number}' * (count > 1)}, not {tuple(batch)}. "
                "For a single example, pass x[None].",
            )
        sizes = [batch[0] for batch in given]
        require(min(sizes) == max(sizes), f"The inputs differ in their batch sizes: {sizes}.")

    def run(
        self, inputs: Sequence[Value], apply: Callable[[int, list[Value]], Value]
    ) -> list[Value]:
        """Passes the inputs through the nodes. `apply` gets a node's index and what it reads."""
        values, further = {0: inputs[0]}, iter(inputs[1:])
        for index, (_, sources) in enumerate(self.nodes):
            values[index + 1] = apply(index, [values[x] for x in sources] or [next(further)])
            for value in self._spent[index]:
                del values[value]
        return [values[value] for value in self._results]

    @cached_property
    def _results(self) -> list[int]:
        return [len(self.nodes), *(index + 1 for index in self.ports(ops.Output))]

    @cached_property
    def _spent(self) -> list[set[int]]:
        """For each node, the values that it is the last to need."""
        last_reader = {x: index for index, (_, xs) in enumerate(self.nodes) for x in xs}
        last_reader |= dict.fromkeys(self._results, len(self.nodes))
        return [{x for x in xs if last_reader[x] == i} for i, (_, xs) in enumerate(self.nodes)]

    def peak_floats(self, scratch: Sequence[int] = ()) -> int:
        """The most floats held at once for one example, with any `scratch` of each node."""
        sizes = [prod(shape) for shape in self.shapes]
        peak = live = sizes[0]
        for index, spent in enumerate(self._spent):
            live += sizes[index + 1]
            peak = max(peak, live + (scratch[index] if scratch else 0))
            live -= sum(sizes[value] for value in spent)
        return peak
